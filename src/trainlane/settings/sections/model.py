"""The model to start from, and which of its weights are trained."""

from typing import Literal

from trainlane.settings.fields import IMAGE, TEXT, Names, Parts, Section, setting


class Model(Section):
    name: str = setting(
        "",
        "A name on the Hugging Face Hub, such as `timm/NAME`, a folder, or a folder's `s3://` address. "
        "For images also a torchvision classifier, `resnet8`, `resnet20`, `resnet56` or `mnist-cnn`.",
        old="MODEL_NAME_OR_PATH",
    )
    revision: str = setting(
        "",
        "A hub model's branch, tag or commit. Unset: the commit that this workspace met first.",
        free=True,
    )
    method: Literal["lora", "qlora", "full"] = setting(
        "lora", "Train adapters, adapters on a 4-bit model, or every weight.", only=TEXT, old="PEFT_METHOD"
    )
    adapter: str = setting(
        "",
        "A LoRA adapter to continue from: a run, a published model, a folder, `hf://OWNER/NAME` or an `s3://` address.",
        only=TEXT,
        free=True,
    )
    new_tokens: Names = setting([], "Tokens to add to the tokenizer, and to train.", only=TEXT, keyed=True)
    router_aux_loss_coef: float | None = setting(
        None, "The weight of a mixture of experts' load-balancing loss. Unset: the model's own.", only=TEXT, ge=0
    )
    trust_remote_code: bool = setting(False, "Run the Python files that come with the model.", only=TEXT)
    weights: str = setting(
        "",
        "Starting weights: a file, a URL, `hf://OWNER/NAME`, or torchvision's name for them (`DEFAULT`).",
        only=IMAGE,
        free=True,
        old="--pretrained_weights",
    )
    freeze: Parts = setting(
        False, "`true` trains the head alone. A list, such as `[conv1, layer1]`, freezes those parts.", only=IMAGE
    )
    secret: str = setting("", "On a cluster, the secret with `HF_TOKEN`, or a data connection.", free=True)


class Lora(Section):
    rank: int = setting(8, "The adapters' rank.", ge=1, old="LORA_R")
    alpha: int = setting(16, "An adapter's output is scaled by alpha / rank.", ge=1, old="LORA_ALPHA")
    dropout: float = setting(0.0, "Dropout on the adapters' input.", ge=0, lt=1, old="LORA_DROPOUT")
    target_modules: Names = setting(
        [],
        "The layers to adapt, such as `q_proj`. Unset: the linear ones and the experts, but not the head or routers.",
        old="TARGET_MODULES",
    )
    merge: bool = setting(False, "Also export the model with the adapters merged in, as `model/merged/`.")
