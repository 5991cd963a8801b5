"""Published models whose rows are ragged or unmarked, against plain PyTorch.

The configurations are narrow, and the batches long enough for activations to outweigh the
gradients and the recorded graph, as they do at full size.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholebatch as wb
from support import TOLERANCE, assert_same, import_geometric, plain_peak, run_step

pytestmark = pytest.mark.values

SINGLE = TOLERANCE[torch.float32]
WORDS = 64


def trunk():
    layers = ((3, 1), (16, 1), (16, 2), (16, 1), (16, 2), (16, 2))
    blocks = [(nn.Conv2d(a, 16, 3, s, 1), nn.GroupNorm(4, 16), nn.SiLU()) for a, s in layers]
    body = nn.Sequential(*[module for block in blocks for module in block])
    body.out_channels = 16
    return body


def scenes(rows):
    """Images of differing heights, with no to three boxes each."""
    boxes = torch.tensor([[4.0, 4, 30, 36], [20, 10, 44, 34], [24, 2, 60, 26]])
    targets = [{"boxes": boxes[: i % 4], "labels": torch.arange(i % 4) + 1} for i in range(rows)]
    return [torch.rand(3, 64 - 8 * (i % 3), 64) for i in range(rows)], targets


def detect(model, batch):
    losses = model(*batch)
    sum(losses.values()).backward()
    return losses


def detector(name, **options):
    detection = pytest.importorskip("torchvision.models.detection")
    anchors = detection.anchor_utils.AnchorGenerator(((16, 32),), ((1.0,),))
    anchoring = "anchor_generator" if name == "RetinaNet" else "rpn_anchor_generator"
    return getattr(detection, name)(
        trunk(), min_size=64, max_size=64, **{anchoring: anchors}, **options
    )


def retinanet():
    return detect, detector("RetinaNet", num_classes=4), scenes(24), None


def faster_rcnn():
    torchvision = pytest.importorskip("torchvision")
    heads = torchvision.models.detection.faster_rcnn
    model = detector(
        "FasterRCNN",
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 3, 2),
        box_head=heads.TwoMLPHead(16 * 9, 32),
        box_predictor=heads.FastRCNNPredictor(32, 4),
        rpn_post_nms_top_n_train=24,
        box_batch_size_per_image=16,
    )
    return detect, model, scenes(24), None


def own_loss(model, batch):
    loss = model(**wb.split(batch)).loss
    loss.backward()
    return loss


def detr():
    transformers = pytest.importorskip("transformers")
    backbone = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], out_features=["stage2"]
    )
    sizes = {"d_model": 16, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "num_queries": 6}
    depths = {"encoder_layers": 2, "decoder_layers": 1}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    config = transformers.DetrConfig(
        backbone_config=backbone,
        backbone=None,  # transformers 5.0 would take these three from timm.
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        num_labels=3,
        dropout=0.0,
        init_std=0.2,
        **sizes,
        **depths,
        **heads,
    )
    rows = 32
    labels = [
        {"class_labels": torch.arange(i % 4) % 3, "boxes": 0.2 + 0.3 * torch.rand(i % 4, 4)}
        for i in range(rows)
    ]

    def step(model, batch):
        loss = model(wb.split(batch[0]), labels=batch[1]).loss
        loss.backward()
        return loss

    model = transformers.DetrForObjectDetection(config)
    return step, model, (torch.randn(rows, 3, 64, 64), labels), SINGLE


DECODER = {
    "vocab_size": WORDS,
    "hidden_size": 16,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "use_cache": False,
}


def experts(name, implementation, **config):
    """With the balancing loss, which takes its shares over the full batch."""
    model = getattr(pytest.importorskip("transformers"), name)
    config = model.config_class(
        **DECODER,
        **config,
        output_router_logits=True,
        router_aux_loss_coef=0.5,
        experts_implementation=implementation,
    )
    tokens = torch.randint(WORDS, (96, 48))
    mask = (torch.arange(48) < torch.randint(24, 49, (96, 1))).long()
    batch = {"input_ids": tokens, "labels": tokens, "attention_mask": mask}
    # PyTorch's grouped product takes no float64.
    dtype = torch.float32 if implementation == "grouped_mm" else torch.float64
    return own_loss, model(config).to(dtype), batch, SINGLE


def mixtral(implementation):
    return experts("MixtralForCausalLM", implementation, num_local_experts=4)


def qwen(implementation):
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    return experts(
        "Qwen2MoeForCausalLM", implementation, num_experts=8, num_experts_per_tok=4, **sizes
    )


def llava():
    transformers = pytest.importorskip("transformers")
    vision = transformers.CLIPVisionConfig(
        hidden_size=16,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=16,
        patch_size=4,
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=transformers.LlamaConfig(**DECODER),
        image_token_index=0,
        image_seq_length=16,
    )
    rows = 96
    tokens = torch.randint(1, WORDS, (rows, 48))
    for row in range(rows):
        tokens[row, row % 8 : row % 8 + 16] = 0
    batch = {
        "input_ids": tokens,
        "labels": tokens.masked_fill(tokens == 0, -100),
        "pixel_values": torch.randn(rows, 3, 16, 16),
    }
    return own_loss, transformers.LlavaForConditionalGeneration(config), batch, SINGLE


def graph_attention():
    geometric = import_geometric()
    nodes = 1000
    graph = geometric.data.Data(
        x=torch.randn(nodes, 8),
        edge_index=torch.randint(nodes, (2, 30 * nodes)),
        y=torch.randint(4, (nodes,)),
        train_mask=torch.rand(nodes) < 0.5,
    )

    def step(model, graph):
        graph = wb.split(graph)
        scores = model(graph.x, graph.edge_index)
        loss = F.cross_entropy(scores[graph.train_mask], graph.y[graph.train_mask])
        loss.backward()
        return loss

    return step, geometric.nn.GAT(8, 64, 2, 4, heads=4, v2=True), graph, None


CASES = {
    "retinanet": retinanet,
    "faster_rcnn": faster_rcnn,
    "detr": detr,
    "mixtral": lambda: mixtral("grouped_mm"),
    "mixtral_by_expert": lambda: mixtral("eager"),
    "qwen": lambda: qwen("grouped_mm"),
    "qwen_by_expert": lambda: qwen("eager"),
    "llava": llava,
    "graph_attention": graph_attention,
}


@pytest.mark.parametrize("name", CASES)
def test_a_model_takes_a_fifth_of_the_memory(name, float64, device):
    step, model, batch, tolerance = CASES[name]()

    memory = plain_peak(step, (model.train(), batch), device) // 5
    expected, _ = run_step(lambda model: step(model, batch), model, enabled=False)
    actual, report = run_step(lambda model: step(model, batch), model, memory=memory)
    assert_same(actual, expected, tolerance)
    assert report.peak_bytes <= memory
    assert report.recompute_ratio < 3
