"""What `%load_ext yax_nb` calls. The magics themselves load only then."""

from typing import Any


def load_ipython_extension(shell: Any) -> None:
    """Adds `%yax`, `%%yax` and their completions to an IPython shell."""
    from yax_nb._magics.magics import YaxMagics

    unload_ipython_extension(shell)
    magics = YaxMagics(shell)
    shell.register_magics(magics)
    shell.Completer.custom_matchers.append(magics.matcher)


def unload_ipython_extension(shell: Any) -> None:
    """Removes them, and lets go of the current trace and its arguments."""
    manager = shell.magics_manager
    if (magics := manager.registry.pop("YaxMagics", None)) is not None:
        for table in manager.magics.values():
            table.pop("yax", None)
        shell.Completer.custom_matchers.remove(magics.matcher)
        shell.configurables.remove(magics)
        magics.session.forget()
