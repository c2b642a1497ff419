"""A worker's report in the engine's log: a short line, details, and warnings for what needs attention."""

import logging

from indexfuse.hooks.patcher import State
from indexfuse.plugin.report import Report


def announce(report: Report, log: logging.Logger, *, is_first_rank: bool) -> None:
    """Ranks agree on what applied, so one gives the details. Why a patch failed can differ between them."""
    log.info("indexfuse %s.", headline := report.headline())
    for outcome in report.outcomes:
        if outcome.state is State.FAILED:
            log.warning("indexfuse: %s. Stock code runs in its place.", outcome)
        elif is_first_rank and not headline.endswith(str(outcome)):
            log.log(
                logging.DEBUG if outcome.state is State.NOT_NEEDED else logging.INFO, "indexfuse: %s.", outcome
            )
    if is_first_rank and any(outcome.untested for outcome in report.outcomes):
        log.warning("indexfuse: its checks passed, but this release is untested. Run `indexfuse verify`.")
