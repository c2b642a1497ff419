from indexfuse.hooks import Patch


def tagging_patch(name, *targets, then=None, **fields):
    """A patch that appends its name to the list that each target returns."""

    def apply(context):
        for target in targets:
            context.wrap(target)(lambda call: [*call(), name])
        if then:
            then(context)

    defaults = {"engine": "toy", "target": targets[0], "tested": "==1.0", "why": "", "until": ""}
    return Patch(name=name, apply=apply, **defaults | fields)


def raising(error):
    def raise_it(*_):
        raise error

    return raise_it
