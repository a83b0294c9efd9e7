"""`tvm-fp8 generate` and `tvm-fp8 chat`."""

import contextlib
import dataclasses
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from ..generation.options import Options
from ..generation.replies import Reply
from ..model.compile import compile_model
from ..model.model import Model, load_model
from ..model.saved import holds_a_model
from ..quantization.recipe import Recipe
from ..support.progress import step
from . import recipe as recipes
from .output import AsJson, TargetName, show_json

ModelName = Annotated[str, typer.Argument(help="A saved model, or a Hugging Face name or folder.")]
MaxNewTokens = Annotated[int, typer.Option(help="The most tokens of a reply.")]
Temperature = Annotated[float, typer.Option(help="At 0, the likeliest token is taken.")]
TopK = Annotated[int | None, typer.Option(help="Sample among so many of the likeliest tokens.")]
TopP = Annotated[float, typer.Option(help="Sample among the likeliest tokens that hold this probability.")]
Seed = Annotated[int | None, typer.Option(help="Makes the samples repeat.")]
Stop = Annotated[list[str] | None, typer.Option(help="A string that ends a reply. Repeatable.")]
CacheTokens = Annotated[int | None, typer.Option(help="The most tokens that the KV cache holds.")]


def _opened(
    name: str, recipe: Recipe | None, target: str | None, revision: str | None, cache: int | None
) -> Model:
    if not holds_a_model(Path(name).expanduser()):
        return compile_model(name, recipe, target, revision=revision, cache_tokens=cache)
    if recipe or revision:
        raise ValueError(f"{name} is compiled already, and takes no recipe or revision")
    with step("Loading the model"):
        model = load_model(Path(name).expanduser(), target, cache_tokens=cache)
    model._progress = True
    return model


class _Printer:
    """Prints replies as they come, and keeps count of their tokens and their time."""

    def __init__(self, model: Model, options: Options, is_quiet: bool = False) -> None:
        self._model, self._options, self._is_quiet = model, options, is_quiet
        self.tokens, self.seconds = 0, 0.0

    def reply(self, prompt: Any) -> Reply:
        pieces, start = self._model.stream(prompt, **vars(self._options)), time.perf_counter()
        try:
            with contextlib.closing(pieces):
                while True:
                    self._print(next(pieces))
        except StopIteration as end:
            self.tokens += len(end.value.tokens)
            self.seconds += time.perf_counter() - start
            return end.value
        finally:
            self._print("\n")

    def _print(self, text: str) -> None:
        if not self._is_quiet:
            print(text, end="", flush=True)

    def show_speed(self) -> None:
        if self.tokens:
            speed = f"{self.tokens / self.seconds:.1f} tokens a second"
            print(
                f"{self.tokens} tokens in {self.seconds:.2f} s, reading the prompt included: {speed}",
                file=sys.stderr,
            )


def generate(
    model: ModelName,
    prompt: Annotated[str, typer.Argument(help="The text to continue.")],
    as_chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    max_new_tokens: MaxNewTokens = 128,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    seed: Seed = None,
    stop: Stop = None,
    cache_tokens: CacheTokens = None,
    target: TargetName = None,
    recipe: recipes.RecipeName = None,
    head: recipes.WithHead = False,
    attention: recipes.WithAttention = False,
    revision: recipes.Revision = None,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt with a language model."""
    options = Options(max_new_tokens, temperature, top_k, top_p, seed, stop or ())
    if not prompt:
        raise ValueError("the prompt is empty")
    chosen = recipes.recipe_of(recipe, None, None, None, None, head, attention)
    printer = _Printer(_opened(model, chosen, target, revision, cache_tokens), options, is_quiet=as_json)
    reply = printer.reply([{"role": "user", "content": prompt}] if as_chat else prompt)
    if as_json:
        show_json(dataclasses.asdict(reply) | {"tokens_a_second": printer.tokens / printer.seconds})
    printer.show_speed()


def chat(
    model: ModelName,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    max_new_tokens: MaxNewTokens = 1024,
    temperature: Temperature = 0.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    seed: Seed = None,
    stop: Stop = None,
    cache_tokens: CacheTokens = None,
    target: TargetName = None,
    recipe: recipes.RecipeName = None,
    head: recipes.WithHead = False,
    attention: recipes.WithAttention = False,
    revision: recipes.Revision = None,
) -> None:
    """Chat with a language model, a line at a time. Ctrl-C drops a reply, and Ctrl-D ends the chat."""
    options = Options(max_new_tokens, temperature, top_k, top_p, seed, stop or ())
    chosen = recipes.recipe_of(recipe, None, None, None, None, head, attention)
    opened = _opened(model, chosen, target, revision, cache_tokens)
    printer, messages = _Printer(opened, options), [{"role": "system", "content": system}] if system else []
    opened.stream(
        [*messages, {"role": "user", "content": "Hello"}], 1
    )  # checks and compiles, and runs nothing
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if not (line := input("> " if sys.stdin.isatty() else "").strip()):
                continue
            asked = [*messages, {"role": "user", "content": line}]
            with contextlib.suppress(KeyboardInterrupt):
                messages = [*asked, {"role": "assistant", "content": printer.reply(asked).text or ""}]
    printer.show_speed()
