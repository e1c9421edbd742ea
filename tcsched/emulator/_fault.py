"""The error that a faulty kernel raises."""

from tcsched._errors import Failed


class KernelFault(Failed):
    """A kernel did something that a GPU would refuse, or might get wrong.

    The message names the kernel, the block, the thread and the PTX line.
    """

    __module__ = "tcsched.emulator"

    @property
    def kind(self) -> str:
        """What went wrong, such as "out of bounds", "race" or "deadlock"."""
        return str(self).partition(":")[0]
