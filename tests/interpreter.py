"""Halves the time that Triton's interpreter takes, by leaving out work that has no effect."""

from dataclasses import replace

from triton.runtime import interpreter


def skip_idle_work():
    # Outside debug mode, Triton computes an overflow check for each integer operation and then drops it.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # Each call of a device function patches the language anew, though a launch undoes that only at its end.
    launch, patch_language, patched_for = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_unpatched(self, *args, **kwargs):
        patched_for.clear()
        return launch(self, *args, **kwargs)

    def patch_once_for_each_module(function):
        if function.__module__ in patched_for:
            return None
        patched_for.add(function.__module__)
        return patch_language(function)

    interpreter.GridExecutor.__call__ = launch_unpatched
    interpreter._patch_lang = patch_once_for_each_module
