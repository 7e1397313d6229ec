"""Exercises: checks a student's kernel, and gives hints and solutions.

An `Exercise` is a function that tries one case, such as 33 elements, with a `Trial`: it makes inputs, launches the
kernel, and says what NumPy expects. `judge.py` runs each case on the simulator, and stops at the first that fails. So
a ReLU that skips its zeros gets the `Verdict` "relu: not yet. With 33 elements, output[2] is never written."
The manual's exercises are in `chapters/`, and a teacher's are written in the same way.
"""

from nbgpu.errors import ArgumentError, entry_point
from nbgpu.exercises.catalog import Exercise, exercise, find
from nbgpu.exercises.judge import judge
from nbgpu.exercises.trial import Trial
from nbgpu.exercises.verdict import Verdict
from nbgpu.runtime.kernel import Kernel
from nbgpu.wording import describe

__all__ = ["Exercise", "Trial", "Verdict", "check", "exercise", "find", "hint", "solution"]


@entry_point
def check(kernel: Kernel, name: Exercise | str | None = None) -> Verdict:
    """Tries `kernel` on the simulator, and prints the verdict. The exercise is the one of its own name, or `name`."""
    if not isinstance(kernel, Kernel):
        raise ArgumentError(
            f"exercises.check needs your kernel, but got {describe(kernel)}\n"
            "  Run its %%gpu_kernel cell, and pass its name without quotes."
        )
    verdict = judge(find(name or kernel), kernel)
    verdict.show()
    return verdict


@entry_point
def hint(exercise: Kernel | Exercise | str) -> None:
    """Prints a hint. It takes your kernel, or the exercise's name."""
    print(find(exercise).hint or "This exercise has no hint.")


@entry_point
def solution(exercise: Kernel | Exercise | str) -> None:
    """Prints a worked solution, as a cell to paste. It takes your kernel, or the exercise's name."""
    text = find(exercise).solution
    print(f"%%gpu_kernel\n{text}" if text else "This exercise comes with no solution.")
