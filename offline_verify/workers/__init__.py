"""Running independent work in local processes or on a Dask cluster. See docs/cluster.md."""

from lapproof.offline_verify.workers.executor import Workers
from lapproof.offline_verify.workers.tasks import Shared, Task, TaskKilled

__all__ = ["Shared", "Task", "TaskKilled", "Workers"]
