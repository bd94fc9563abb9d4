"""Has a model answer held-out prompts, and scores its answers."""

from collections.abc import Mapping

from trainlane.evaluation.answers import Scorer
from trainlane.evaluation.predictions import Row
from trainlane.tasks.base import Heartbeat
from trainlane.tasks.causal_lm.exchanges import Exchange, Exchanges
from trainlane.tasks.causal_lm.generation import Generator
from trainlane.tasks.causal_lm.lockstep import spread
from trainlane.tasks.causal_lm.models import Model

EXAMPLES = 3
EXAMPLE_TOKENS = 64


def answer(
    model: Model, exchanges: Exchanges, stops: list[int], scorers: Mapping[str, Scorer], limit: int, beat: Heartbeat
) -> list[Row]:
    """This rank's share of the rows. Without any scorer, only the examples are answered."""
    generator = Generator(model, stops)
    generator.try_short_cuts()
    asked = exchanges if scorers else exchanges.at(list(range(min(EXAMPLES, len(exchanges)))))
    limit = limit if scorers else EXAMPLE_TOKENS
    batches = generator.batches([len(exchange.prompt) for exchange in asked], limit)

    def row(index: int, exchange: Exchange, ids: list[int]) -> Row:
        prompt, reference = exchanges.text(exchange.prompt), exchanges.reference(exchange)
        is_cut = not ids or ids[-1] not in stops
        output = exchanges.text(ids if is_cut else ids[:-1])
        scores = {name: score(output, reference, prompt) for name, score in scorers.items() if exchange.is_whole}
        scores = {name: value for name, value in scores.items() if value is not None}
        found = {"prompt": prompt, "reference": reference, "output": output, "cut": is_cut, "scores": scores}
        shown = {"reference": exchanges.text(exchange.reference), "output": exchanges.text(ids[:EXAMPLE_TOKENS])}
        return {"index": index, **found, **({"example": {"prompt": prompt, **shown}} if index < EXAMPLES else {})}

    def work(indices: list[int]) -> list[Row]:
        batch = exchanges.at(indices)
        return list(map(row, indices, batch, generator([exchange.prompt for exchange in batch], limit)))

    return [made for rows in spread(model, work, batches, beat).values() for made in rows]
