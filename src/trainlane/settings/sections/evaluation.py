"""What a language model is scored by, beyond its loss."""

from trainlane.settings.fields import Names, Section, setting


class Eval(Section):
    metrics: Names = setting(
        [],
        "Metrics of generated answers: `exact_match`, `last_number`, `json_match`, `tool_call_match`, "
        "or your own `module:function`.",
    )
    max_new_tokens: int = setting(256, "The longest answer that is generated for those metrics.", ge=1)
    lm_eval: Names = setting([], "Tasks of lm-evaluation-harness. Needs the `lm-eval` extra.")
