"""What a causal language model of transformers says about generation."""

from ..decoder import Decoder
from .original import Source
from .rotary_scaling import switch_of


def decoder_of(source: Source) -> Decoder | None:
    model, tokenizer = source.module, source.tokenizer
    if not (hasattr(model, "can_generate") and model.can_generate()) or model.config.is_encoder_decoder:
        return None
    ends = model.generation_config.eos_token_id
    template = getattr(tokenizer, "chat_template", None)
    special = getattr(tokenizer, "special_tokens_map", {})
    return Decoder(
        () if ends is None else (ends,) if isinstance(ends, int) else tuple(ends),
        template.get("default") if isinstance(template, dict) else template,
        {name: text for name, text in special.items() if isinstance(text, str)},
        max(filter(None, map(switch_of, model.modules())), default=None),
    )
