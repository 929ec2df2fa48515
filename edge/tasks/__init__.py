"""What each task's data looks like and how it is scored. Nothing here imports torch."""

from edge.runtime.errors import EdgeError
from edge.tasks.base import Task
from edge.tasks.blank import BlankTask
from edge.tasks.caption import CaptionTask
from edge.tasks.classify import ClassifyTask
from edge.tasks.vqa import VqaTask

TASKS: dict[str, Task] = {
    "vqa": VqaTask(),
    "caption": CaptionTask(),
    "classify": ClassifyTask(),
    "blank": BlankTask(),
}


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise EdgeError(f"this edge does not know the task {name!r}; upgrade edge")
    return TASKS[name]
