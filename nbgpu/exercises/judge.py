"""Tries a kernel on every case of an exercise, and words the verdict."""

import contextlib
import dataclasses
import io
import re
import warnings
from typing import Any

from nbgpu.errors import ArgumentError, CompileWarning, Error, KernelWarning
from nbgpu.exercises.catalog import Exercise
from nbgpu.exercises.trial import NotYet, Trial
from nbgpu.exercises.verdict import Verdict
from nbgpu.runtime.context import SESSION, DeviceContext
from nbgpu.runtime.kernel import Kernel
from nbgpu.simulator.settings import launch_settings

MOST_PRINTED_LINES, LONGEST_PRINTED_LINE = 20, 200
# A report's cures that a student cannot follow, and what takes their place. A check ignores `ok` comments.
CURES = {
    r"\n.*`// \w+: ok`.*": "",
    r"A new buffer has no values.*": "An output starts with no values: write each element before you read it.",
}


def judge(exercise: Exercise, kernel: Kernel) -> Verdict:
    source = kernel.source  # This raises if the kernel's cell has failed since.
    with (
        SESSION.overridden_by(DeviceContext(exercise.device)),
        launch_settings(step_limit=exercise.step_limit, waivers=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", CompileWarning)  # The kernel's own cell has shown them.
        warnings.simplefilter("error", KernelWarning)
        # A copy has module variables of its own, so the student's keep their values.
        verdict = _try_cases(exercise, kernel.afresh())
    if verdict.passed:
        return dataclasses.replace(verdict, text=f"{exercise.name}: passed. {verdict}")
    declared, wanted = _parameters(source, kernel.name), _parameters(exercise.solution, exercise.name)
    if _names(declared) != _names(wanted) and sorted(_names(declared)) == sorted(_names(wanted)):
        verdict = Verdict("signature", "Its parameters are in the wrong order.")
    cure = f"\n  The exercise calls {exercise.name}({wanted})" if verdict.kind == "signature" and wanted else ""
    return dataclasses.replace(verdict, text=f"{exercise.name}: not yet. {verdict}{cure}")


def _try_cases(exercise: Exercise, kernel: Kernel) -> Verdict:
    shortfalls, has_budget, first_printed = [], False, ""
    for number, case in enumerate(exercise.cases, 1):
        trial, label = Trial(kernel, has_fractions=1 < number == len(exercise.cases)), exercise.describe(case)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            failure = _try_case(exercise, trial, case)
        if failure is not None:
            return dataclasses.replace(failure, printed=_excerpt(output.getvalue(), label))
        first_printed = first_printed or _excerpt(output.getvalue(), label)
        shortfalls += [f"The answers are right, but with {label}, {text}." for text in trial.shortfalls]
        has_budget = has_budget or bool(trial.budget)
    if shortfalls:
        return Verdict("shortfall", shortfalls[0], first_printed)
    cases = {1: "its one case", 2: "both cases"}.get(len(exercise.cases), f"all {len(exercise.cases)} cases")
    budget = ", and within the budget" * has_budget
    return Verdict("passed", f"Right in {cases}, with no faults{budget}.", first_printed)


def _try_case(exercise: Exercise, trial: Trial, case: tuple[Any, ...]) -> Verdict | None:
    """Returns None if the answers are right."""
    label = exercise.describe(case)
    try:
        exercise.run(trial, *case)
        trial.finish()
    except NotYet as problem:
        return Verdict("wrong", f"With {label}, {problem}.")
    except ArgumentError as error:
        # The error's own cure is for whoever makes the launch, and here that is us.
        problem_line = str(error).partition("\n")[0]
        return Verdict("signature", f"It does not take what the exercise gives it:\n  {problem_line}")
    except (Error, KernelWarning) as error:
        report = str(error)
        for pattern, cure in CURES.items():
            report = re.sub(pattern, cure, report)
        return Verdict("fault", f"With {label}:\n{type(error).__name__}: {report}")
    if not trial.comparisons:
        raise ValueError(f"the exercise {exercise.name} checks nothing with {label}")
    return None


def _excerpt(printed: str, label: str) -> str:
    lines = printed.splitlines()
    if not lines:
        return ""
    shown = [line[:LONGEST_PRINTED_LINE] for line in lines[:MOST_PRINTED_LINES]]
    rest = ["... and more. To see it all, launch the kernel yourself."] * (len(lines) > len(shown))
    return "\n  ".join([f"With {label}, the kernel printed:", *shown, *rest]) + "\n"


def _parameters(source: str, name: str) -> str:
    """Returns a kernel's parameters as they are written. They serve only to word a verdict."""
    match = re.search(rf"__global__[^;{{]*?\b{re.escape(name)}\s*\(([^;{{]*)\)\s*{{", source)
    return " ".join(match[1].split()) if match else ""


def _names(parameters: str) -> list[str]:
    return re.findall(r"(\w+)\s*(?:,|$)", parameters)
