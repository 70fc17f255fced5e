"""What `%load_ext yax_nb` calls. The magics themselves load only then."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """Adds `%yax`, `%%yax` and their completions to an IPython shell.

    >>> yax.load_ipython_extension(shell)  # what `%load_ext yax_nb` does
    >>> shell.find_line_magic("yax") is not None
    True
    """
    from yax_nb._magics.magics import YaxMagics

    unload_ipython_extension(shell)
    shell.register_magics(YaxMagics(shell))


def unload_ipython_extension(shell: "InteractiveShell") -> None:
    """Removes them, and lets go of the current trace and its arguments.

    >>> yax.load_ipython_extension(shell)
    >>> yax.unload_ipython_extension(shell)  # what `%unload_ext yax_nb` does
    >>> shell.find_line_magic("yax") is None
    True
    """
    manager = shell.magics_manager
    if (magics := manager.registry.pop("YaxMagics", None)) is not None:
        for table in manager.magics.values():
            table.pop("yax", None)
        magics.remove_matcher()
        shell.configurables.remove(magics)
        magics.session.forget()
