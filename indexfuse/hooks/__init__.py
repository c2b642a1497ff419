"""What a patch is, and how patches are found, applied, agreed between ranks and undone."""

from indexfuse.hooks.capture import Capture
from indexfuse.hooks.patch import Host, Moment, NotNeeded, Patch, PatchContext, Unsupported
from indexfuse.hooks.seams import Call
from indexfuse.hooks.specs import hookimpl

__all__ = ["Call", "Capture", "Host", "Moment", "NotNeeded", "Patch", "PatchContext", "Unsupported", "hookimpl"]
