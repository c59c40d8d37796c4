"""Which kernels `ddpviz lab` may stop. Jupyter's own culling stops them, as jupyter/ sets it up to do."""

from typing import Any

from jupyter_server.services.kernels.kernelmanager import AsyncMappingKernelManager

ANSWER_SECONDS = 2


class LabKernelManager(AsyncMappingKernelManager):
    """Spares two kinds of kernel that Jupyter would take for abandoned.

    Jupyter counts from a kernel's last message, so it would stop that of a tab which is only reconnecting,
    after a reload or the computer's sleep. It also takes a running cell for finished once a subshell has
    answered some request beside it.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._rounds_without_tab: dict[str, int] = {}  # not seconds, which go on while the computer sleeps

    def notify_connect(self, kernel_id: str) -> None:
        super().notify_connect(kernel_id)
        self._rounds_without_tab.pop(kernel_id, None)

    async def cull_kernel_if_idle(self, kernel_id: str) -> None:
        if self.kernel_model(kernel_id)["connections"]:
            return
        rounds = self._rounds_without_tab.get(kernel_id, 0)
        self._rounds_without_tab[kernel_id] = rounds + 1
        if rounds * self.cull_interval >= self.cull_idle_timeout and await self._is_between_cells(kernel_id):
            await super().cull_kernel_if_idle(kernel_id)

    async def _is_between_cells(self, kernel_id: str) -> bool:
        """This request waits in the same queue as the cells, and does not count as activity."""
        client = self.get_kernel(kernel_id).client()
        client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        try:
            await client.kernel_info(reply=True, timeout=ANSWER_SECONDS)
        except TimeoutError:
            return False
        finally:
            client.stop_channels()
        return kernel_id in self
