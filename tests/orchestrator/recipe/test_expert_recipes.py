"""The ready recipes for mixtures."""

import pytest

from orchestrator.plan.targets import routed_class
from orchestrator.planner import make_plan
from orchestrator.recipe import load_recipe
from orchestrator.source.model_info import ModelInfo
from workers.errors import InputError


def planned(folder, recipe, **flags):
    return make_plan(ModelInfo(folder, False).check(), load_recipe(recipe, flags), True)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "qwen3_next", "llama4_text"])
@pytest.mark.parametrize("recipe", ["w4a16-experts", "nvfp4-experts"])
def test_routed_experts_get_4_bits_whatever_they_are_called(tiny, family, recipe):
    flags = {"group_size": 16} if recipe == "w4a16-experts" else {}
    plan = planned(tiny(family), recipe, **flags)
    solvers = [(m.experts is not None, m.solver) for m in plan.targets]
    found = {(is_routed, solver.grid.bits, solver.method) for is_routed, solver in solvers}
    assert found == {(True, 4, "gptq"), (False, 8, "rtn")}
    assert not any("has none" in notice or "multi-token" in notice for notice in plan.notices)
    assert not flags or not any("in_proj_ba" in name for name in plan.matrices)


def test_llama_4s_attention_is_not_in_blocks(tiny):
    plan = planned(tiny("llama4_text"), "w4a16-experts", group_size=16)
    linear = [member for member in plan.targets if member.experts is None]
    rows = {(m.name.split(".")[3], m.solver.grid.tile_rows) for m in linear}
    assert rows == {("self_attn", 1), ("feed_forward", 16)}


def test_a_dense_model_is_told_what_it_gets(tiny):
    plan = planned(tiny(), "nvfp4-experts")
    assert "this model has none; its other layers get FP8_DYNAMIC" in plan.notices[0]
    with pytest.raises(InputError, match="no routed experts"):
        planned(
            tiny(), {"group_size": 32, "groups": [{"targets": "RoutedExperts", "scheme": "FP8"}]}
        )


def test_experts_that_are_modules_of_their_own_count_and_shared_ones_do_not():
    assert routed_class("model.layers.3.mlp.experts.12.up_proj")
    assert not routed_class("model.layers.3.mlp.shared_experts.up_proj")
