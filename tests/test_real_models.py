"""Models from other libraries, built small from their configs, against autodiff."""

import warnings

import pytest
import torch
import torchvision
from torch import nn

from pe_wrap import ProbabilisticEnsemble

from . import oracle
from .oracle import assert_close, assert_matches, assert_rows_close
from .problems import bert, exact, mlp, rows

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import lightning
    import peft
    import timm
    import transformers

IMAGES, LABELS = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0)), torch.tensor([0, 1, 2, 1])
IDS = torch.tensor([[5, 6, 7, 8, 9], [9, 4, 3, 0, 0], [7, 7, 2, 2, 0], [3, 8, 0, 0, 0]])
TEXT = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}
BERT = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VIT = {"num_classes": 3, "img_size": 32, "embed_dim": 12, "depth": 1, "num_heads": 2}


def warmed(model):
    """Give BatchNorm real statistics, without which a deep untrained network's features vanish."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(16, 3, 32, 32))
    return model


@pytest.mark.parametrize(
    ("make", "head"),
    [
        (lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=3), "fc"),
        (lambda: torchvision.models.resnet18(num_classes=3), "fc"),
        (
            lambda: torchvision.models.VisionTransformer(32, 16, 1, 2, 8, 8, num_classes=3, representation_size=6),
            "heads.head",
        ),
        (lambda: timm.create_model("test_resnet", num_classes=3), "fc"),
        (lambda: timm.create_model("test_efficientnet", num_classes=3), "classifier"),
        (lambda: timm.create_model("vit_tiny_patch16_224", **VIT), "head"),
        (lambda: timm.create_model("dla46_c", num_classes=3), "fc"),
    ],
)
def test_image_classifiers(make, head):
    model = warmed(make())
    nn.init.normal_(model.get_submodule(head).weight, std=0.03)
    pe = exact(model, (IMAGES, LABELS), structure="kron")
    assert pe.members[0].head_name == head
    assert model.training
    outputs, jacobians = oracle.jacobian(model, head, lambda m: m(IMAGES.double()))
    phi = jacobians[:, 0, 0]
    assert_close(pe.features(IMAGES)[0], phi, 1e-3)
    # The prior is isotropic, so only the span of these rows' features matters, and there the matrices are small.
    jacobians = jacobians @ torch.linalg.qr(phi.T).Q
    curvature = oracle.curvature("classification", outputs, jacobians, "kron")
    precision = curvature + pe.members[0].prior_precision * torch.eye(len(curvature))
    out = pe.predict(IMAGES)
    for name, value in oracle.predictive(
        "classification", [outputs], [oracle.covariances(jacobians, precision)]
    ).items():
        assert_rows_close(getattr(out, name), value, 3e-2)


def test_squeezenet_is_refused():
    model = torchvision.models.squeezenet1_1(num_classes=3)
    with pytest.raises(ValueError, match=r"Member 0 \(SqueezeNet\).*'classifier.1'.*relu.*Wrap the model"):
        exact(model, (IMAGES, LABELS))


def test_distilled_deit_has_two_heads_unless_one_is_named():
    model = timm.create_model("deit_tiny_distilled_patch16_224", **VIT)
    assert exact(model, (IMAGES, LABELS)).members[0].head_name == "head + head_dist"
    assert_matches(exact(model, (IMAGES, LABELS), head="head"), IMAGES, model, "head", lambda m: m(IMAGES.double()))


def test_torchvision_segmentation_with_an_auxiliary_head():
    from torchvision.models.segmentation.fcn import FCN, FCNHead

    class Backbone(nn.Conv2d):
        def forward(self, x):
            return dict.fromkeys(("out", "aux"), super().forward(x))

    model, x = FCN(Backbone(3, 24, 2, 2), FCNHead(24, 3), FCNHead(24, 3)), IMAGES[:2, :, :6, :6]
    y = torch.randint(3, (2, 6, 6))
    y[0, :2] = -100
    pe = exact(model, (x, y))
    assert pe.predict(x).probs.shape == (2, 3, 6, 6)
    assert_matches(pe, x, model, "classifier.4", lambda m: m(x.double())["out"].movedim(1, -1), kept=y >= 0, axis=1)


def test_hugging_face_sequence_classifier():
    model = bert()
    batch = transformers.BatchEncoding(TEXT | {"labels": LABELS})
    pe = exact(model, [batch])
    assert_matches(pe, batch, model, "classifier", lambda m: m(**TEXT).logits)
    assert torch.equal(pe.predict(**batch).probs, pe.predict(IDS, TEXT["attention_mask"]).probs)


def test_gpt2_pools_after_its_head_and_skips_padding():
    config = {"vocab_size": 12, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    model = transformers.GPT2ForSequenceClassification(transformers.GPT2Config(**config, num_labels=3, pad_token_id=0))
    pe = exact(model, [TEXT | {"labels": LABELS}])
    assert_matches(pe, TEXT, model, "score", lambda m: m(**TEXT).logits)
    assert_close(pe.predict(IDS[3:, :2]).epistemic, pe.predict(TEXT).epistemic[3:], 1e-4)


def test_hugging_face_token_classifier():
    model, labels = bert(transformers.BertForTokenClassification), (IDS % 3).where(IDS > 0, -100)
    pe = exact(model, [TEXT | {"labels": labels}])
    assert pe.predict(TEXT).epistemic.shape == (4, 5)
    assert_matches(pe, TEXT, model, "classifier", lambda m: m(**TEXT).logits, kept=IDS > 0, shown=IDS > 0)


def test_question_answering_is_refused_with_the_true_reason():
    model = transformers.BertForQuestionAnswering(transformers.BertConfig(**BERT))
    with pytest.raises(ValueError, match="one layer 'qa_outputs'.*softmax across tokens.*torch.stack"):
        exact(model, [TEXT | {"start_positions": LABELS, "end_positions": LABELS}])
    with pytest.raises(ValueError, match="softmax across choices or tokens"):
        exact(model, (IDS, LABELS), head="qa_outputs")


def test_members_of_different_families_share_a_batch():
    config = transformers.DistilBertConfig(vocab_size=12, dim=6, n_layers=1, n_heads=2, hidden_dim=8, num_labels=3)
    models = [bert(), transformers.DistilBertForSequenceClassification(config)]
    batch = TEXT | {"token_type_ids": torch.zeros_like(IDS), "labels": LABELS}
    out = ProbabilisticEnsemble.from_models(models, [batch], prior_precision=1e12).predict(batch)
    assert_close(out.probs, sum(model.eval()(**TEXT).logits.softmax(1) for model in models) / 2)


@pytest.mark.parametrize(
    ("options", "head"),
    [
        ({"task_type": "SEQ_CLS", "target_modules": ["query"]}, "base_model.model.classifier.modules_to_save.default"),
        ({"target_modules": ["query", "classifier"]}, "base_model.model.classifier.base_layer"),
    ],
)
def test_peft_lora(options, head):
    model = peft.get_peft_model(bert(), peft.LoraConfig(r=2, init_lora_weights=False, **options))
    for name in (None, "base_model.model.classifier"):
        pe = exact(model, [TEXT | {"labels": LABELS}], head=name)
        assert pe.members[0].head_name == head
        assert_matches(pe, TEXT, model, head, lambda m: m(**TEXT).logits)


def test_lightning_module():
    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, x):
            return self.net(x).log_softmax(1)

    model, (x, y) = Lit(), rows("classification", 10, 0)
    assert_matches(exact(model, (x, y)), x, model, "net.2", lambda m: m.net(x.double()))


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore")
def test_pretrained_resnet():
    model, x = timm.create_model("resnet18.a1_in1k", pretrained=True), torch.randn(8, 3, 224, 224)
    pe = ProbabilisticEnsemble.from_models(model, (x, torch.arange(8)), prior_precision=1e9)
    assert_close(pe.predict(x).probs, model.eval()(x).softmax(1), 1e-3)


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore")
def test_pretrained_distilbert():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        ["A joy.", "Dull and far too long."], padding=True, return_tensors="pt"
    )
    pe = exact(model, [{**batch, "labels": torch.tensor([1, 0])}], prior_precision=100.0)
    assert pe.predict(batch).labels.tolist() == [1, 0]
    assert_matches(pe, batch, model, "classifier", lambda m: m(**batch).logits, tolerance=1e-3)
