"""`verify` on a language model with LoRA, where plain PyTorch's loss is the less accurate."""

import pytest
import torch

import wholebatch as wb

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("error:wholebatch.verify")


@torch.library.custom_op("testing::add_mean", mutates_args=())
def add_mean(x: torch.Tensor) -> torch.Tensor:
    """It mixes the rows a little, so a rule that cuts it along the batch is wrong."""
    return x + 0.01 * x.mean(0)


add_mean.register_fake(torch.empty_like)
add_mean.register_autograd(lambda _, grad: add_mean(grad))


def tiny():
    """Its vocabulary is large and a few tokens are far likelier than the rest, as in a real one."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=49152, **sizes, **heads)
    )
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0.2
        model.lm_head.weight[:16, 0] = 4.4
    return model, torch.randint(16, (4, 12))


def pretrained():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = [
        "one, two, three, four, five, six,",
        "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday,",
        "The United States of America is a country in North America.",
        "Once upon a time, there was a little girl named Lily.",
    ]
    rows = transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]
    tokens = torch.tensor([row[:12] for row in rows])
    return transformers.AutoModelForCausalLM.from_pretrained(name), tokens


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("load", [tiny, pytest.param(pretrained, marks=pytest.mark.slow)])
def test_the_step_passes_and_a_wrong_rule_is_caught(load, dtype, device):
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.05)
    model, tokens = load()
    model = peft.get_peft_model(model, lora).to(device, dtype).train()
    tokens, mask = (
        tokens.to(device),
        (torch.arange(12) < torch.tensor([[12], [9], [7], [4]])).to(device),
    )

    def step(tokens, mask):
        loss = model(tokens, mask, labels=tokens.masked_fill(~mask, -100)).loss
        loss.backward()
        return loss

    wb.verify(step, tokens, mask, model=model)

    model.get_decoder().layers[-1].self_attn.v_proj.register_forward_hook(
        lambda *call: add_mean(call[-1])
    )
    wb.register_rule(add_mean, "x:b* -> b*")
    with pytest.raises(AssertionError, match="differs: it is"):
        wb.verify(step, tokens, mask, model=model)
