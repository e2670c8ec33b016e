"""Whether the user's steps continue some stored work, and what to say if they do not."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from rp2_utils.errors import UsageError
from rp2_utils.read.reader import Reader
from rp2_utils.steps.user_steps import OwnStep
from rp2_utils.stored.manifests import StepFiles
from rp2_utils.stored.settings import Settings, step_key

_CHANGES_SHOWN = 5


def own_steps(reader: Reader) -> list[OwnStep]:
    return [step for step in reader.steps if isinstance(step, OwnStep)]


def continuing(
    reader: Reader,
    recorded: Settings,
    files: Mapping[str, StepFiles] | None = None,
    is_replaceable: bool = False,
) -> Reader:
    """The reader with each step under its recorded identity, if it gives the same results."""
    then, files = recorded.steps, files or {}
    steps = (
        step.continuing(then[step.name], files.get(step.name, StepFiles()), is_replaceable)
        if isinstance(step, OwnStep) and step.name in then
        else step
        for step in reader.steps
    )
    return replace(reader, steps=tuple(steps))


def has_unidentified_steps(reader: Reader) -> bool:
    """Whether a step uses a value that cannot be compared between runs."""
    return any(step.unidentified for step in own_steps(reader))


def refuse_unidentified_steps(reader: Reader, work: str) -> None:
    for step in own_steps(reader):
        if step.unidentified:
            raise UsageError(
                f"{work} cannot be reused: step {step.name} uses a {step.unidentified}, which "
                "cannot be compared between runs. If it has not changed, give the step "
                f'version="{step.description.version}" and run again. If it has, start afresh.'
            )


def step_advice(changed: Collection[str], recorded: Settings, reader: Reader) -> str:
    """Sentences to end a refusal with, if the user's steps are among what changed."""
    advice, then = "", recorded.steps
    for step in own_steps(continuing(reader, recorded)):
        if (key := step_key(step.name)) not in changed:
            continue
        if step.changes:
            shown, others = step.changes[:_CHANGES_SHOWN], len(step.changes) - _CHANGES_SHOWN
            more = f"; and {others:,} more" if others > 0 else ""
            advice += (
                f" What has changed in {key}: {'; '.join(shown)}{more}. If its results are the "
                f'same, give it version="{then[step.name][1].version}" to continue.'
            )
        elif isinstance(digest := recorded.get(key), str):  # a checkpoint may have no more
            advice += f' If {key} has the same results, give it version="{digest}" to continue.'
    return advice
