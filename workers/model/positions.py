"""How many tokens a model takes in one row."""

from typing import Any

_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def most_tokens(model: Any) -> int | None:
    config = model.config.get_text_config()
    stated = (getattr(config, name, None) for name in _SETTINGS)
    limits = [each for each in stated if isinstance(each, int) and each > 0][:1]
    for name, table in model.named_modules():
        is_table = name.endswith(".position_embeddings")
        # RoBERTa and its kin count positions from just after the padding's.
        if is_table and (padding := getattr(table, "padding_idx", None)) is not None:
            # ProphetNet also embeds the position after each token's.
            ahead = config.model_type == "prophetnet"
            limits.append(len(table.weight) - padding - 1 - ahead)
    return min(limits, default=None)
