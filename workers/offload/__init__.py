"""Offloaded dispatch for any `torch.nn.Module`: weights live in host slabs or on disk."""

from workers.offload.contexts import (
    align_module_device,
    align_modules,
    disable_hf_hook,
    disable_offloading,
)
from workers.offload.models import offloaded_dispatch, offloaded_state_dict, remove_dispatch
from workers.offload.parameters import (
    delete_from_weights_map,
    delete_offload_module,
    delete_offload_parameter,
    get_execution_device,
    get_offloaded_device,
    has_offloaded_params,
    is_module_offloaded,
    offload_to_weights_map,
    register_offload_module,
    register_offload_parameter,
    update_offload_parameter,
    update_parameter_data,
)

__all__ = [
    "align_module_device",
    "align_modules",
    "delete_from_weights_map",
    "delete_offload_module",
    "delete_offload_parameter",
    "disable_hf_hook",
    "disable_offloading",
    "get_execution_device",
    "get_offloaded_device",
    "has_offloaded_params",
    "is_module_offloaded",
    "offload_to_weights_map",
    "offloaded_dispatch",
    "offloaded_state_dict",
    "register_offload_module",
    "register_offload_parameter",
    "remove_dispatch",
    "update_offload_parameter",
    "update_parameter_data",
]
