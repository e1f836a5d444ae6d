"""Which earlier layers novelty reads, and what it reads there."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from pe_wrap import ProbabilisticEnsemble

from .oracle import assert_close
from .problems import Net, sentences


def wrap(model, data, val=None, **options):
    return ProbabilisticEnsemble.from_models(model, data, val, task="classification", prior_precision=1.0, **options)


def layers(pe):
    return [hook.layer for hook in pe._parts[1].members[0].fitted.head.hooks]


def cnn(width=8):
    convolutions = [m for n in (4, width, width) for m in (nn.Conv2d(n, width, 3), nn.ReLU(inplace=True))]
    return nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3))


def test_a_convolution_is_read_as_its_inputs_mean_and_deviation():
    model, x = cnn(), torch.randn(30, 4, 9, 9)
    pe = wrap(model, x)
    assert layers(pe) == ["0", "2", "4"]
    for depth, found in zip((0, 2, 4), pe.features(x)._tables[0].members[0].earlier(slice(None))):
        values = model[:depth](x).flatten(2)
        assert_close(found, torch.cat([values.mean(2), values.std(2, correction=0)], 1))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_layers_can_be_named_for_each_model():
    models, x = [cnn(), cnn()], torch.randn(30, 4, 9, 9)
    assert layers(wrap(models, x, novelty_layers=["4", "2"])) == ["2", "4"]
    assert "novelty_layers=[]" in repr(wrap(models, x, novelty_layers=[["2"], ()]).members[1])
    with pytest.raises(ValueError, match=r"novelty_layers names 'stem'.*These do: \['0', '2', '4'\]"):
        wrap(models, x, novelty_layers=["stem"])


def test_wide_layers_do_not_make_a_large_file():
    sizes = []
    for width in (200, 3000):
        model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 4), nn.Linear(4, 3))
        sizes.append(sum(t.numel() for t in wrap(model, torch.randn(30, width)).state_dict().values() if t.ndim > 1))
    assert sizes[0] == sizes[1]


class Averaged(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner, self.head = nn.Embedding(200, 8, padding_idx=0), nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, input_ids):
        real = (input_ids != 0)[..., None]
        return self.head((self.inner(self.table(input_ids)).tanh() * real).sum(1) / real.sum(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm, self.head = nn.Embedding(200, 8), nn.LSTM(8, 8), nn.Linear(8, 3)

    def forward(self, input_ids, lengths):
        packed = pack_padded_sequence(self.table(input_ids), lengths, batch_first=True, enforce_sorted=False)
        return self.head(self.lstm(packed)[1][0][-1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(200, 8), nn.Linear(8, 3)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, input_ids, padding_mask):
        return self.head(self.layers(self.table(input_ids), src_key_padding_mask=padding_mask)[:, 0])


def bert():
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=200, **sizes))


def gpt2():
    tokens = {"vocab_size": 200, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    return transformers.GPT2ForSequenceClassification(transformers.GPT2Config(n_embd=8, n_layer=2, n_head=2, **tokens))


@pytest.mark.parametrize("make", [Averaged, Recurrent, Encoder, bert, gpt2])
def test_padding_changes_no_rows_score(make):
    def inputs(batch, length=24):
        ids, mask = batch["input_ids"][:, :length], batch["attention_mask"][:, :length]
        own = {Averaged: {}, Recurrent: {"lengths": mask.sum(1)}, Encoder: {"padding_mask": mask == 0}}
        return {"input_ids": ids} | own.get(make, {"attention_mask": mask})

    pe, test = wrap(make(), [inputs(sentences(200))], [inputs(sentences(100))]), sentences(5)
    assert layers(pe)
    padded = pe.predict(inputs(test)).novelty_score
    for row, length in enumerate(test["attention_mask"].sum(1).tolist()):
        alone = inputs({key: value[row : row + 1] for key, value in test.items()}, length)
        assert pe.predict(alone).novelty_score.item() == pytest.approx(padded[row].item(), rel=5e-3, abs=5e-3)


def with_parameters(model, names):
    """Return the same model, with these names for the parameters of its `forward`."""
    listed = ", ".join(names)
    forward = eval(f"lambda self, {listed}: self.model({listed})")
    renamed = type("Renamed", (nn.Module,), {"forward": forward})()
    renamed.model = model
    return renamed


@pytest.mark.parametrize("name", ["tgt", "decoder_input_ids"])
def test_a_taggers_parameter_may_have_any_name(name):
    model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
    train, val = ((torch.randint(1, 30, (60, 6)), torch.randint(3, (60, 6))) for _ in range(2))
    usual, renamed = (wrap(with_parameters(model, [own]), train, val) for own in ("ids", name))
    assert layers(renamed) == layers(usual) == ["model.1"]
    assert_close(renamed.predict(val[0]).novelty_score, usual.predict(val[0]).novelty_score)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(30, 8, padding_idx=0), nn.Linear(8, 3)
        self.inner, self.attention = nn.Linear(8, 8), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, source, answer, real=None):
        memory, ignored = self.inner(self.table(source)), source == 0 if real is None else real == 0
        return self.head(self.attention(self.table(answer), memory, memory, key_padding_mask=ignored)[0])


@pytest.mark.parametrize("length", [6, 9])
@pytest.mark.parametrize("names", [("src", "tgt"), ("question", "answer"), ("question", "answer", "question_mask")])
def test_a_translator_is_known_by_what_it_does(names, length):
    """The source's padding is not the answer's, even where the two have one length."""
    real = torch.arange(length) < torch.randint(2, length + 1, (40, 1))
    inputs = (torch.randint(1, 30, (40, length)) * real, torch.randint(1, 30, (40, 6)), real.long())[: len(names)]
    pe = wrap(with_parameters(Translator(), names), [(*inputs, torch.randint(3, (40, 6)))])
    assert layers(pe) == []
    assert pe.predict(*inputs).probs.isfinite().all()


@pytest.mark.parametrize("second", ["tied", "unread", "static"])
def test_a_tagger_with_a_second_input_is_no_translator(second):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.inner, self.head = nn.Embedding(30, 8), nn.Linear(8, 8), nn.Linear(8, 3)

        def forward(self, words, tgt):
            hidden = self.table(words)
            if second != "unread":
                hidden = hidden + (self.table(tgt) if second == "tied" else tgt[:, None] / 30)
            return self.head(self.inner(hidden).tanh())

    words, other = torch.randint(1, 30, (40, 6)), torch.randint(1, 30, (40, 8 if second == "static" else 6))
    assert layers(wrap(Tagger(), [(words, other, torch.randint(3, (40, 6)))])) == ["inner"]


def test_a_model_that_fails_on_three_rows_says_why():
    def run(s, x):
        if len(x) == 3:
            raise KeyError("no kernel for 3 rows")
        return s.head(s.inner(x).relu())

    model, x = Net(run, inner=nn.Linear(4, 8), head=nn.Linear(8, 3)), torch.randn(30, 4)
    with pytest.raises(ValueError, match="KeyError.*no kernel for 3 rows") as error:
        wrap(model, x, novelty_layers=["inner"])
    assert isinstance(error.value.__cause__, KeyError)


def test_members_that_are_summarised_together_keep_their_own_activations():
    """The third model has other shapes, and each overwrites what its hooked layers read."""

    def run(s, x):
        hidden = s.stem(x)
        mixed = s.mix(hidden)
        flat = hidden.add_(mixed).flatten(1)
        wide = s.wide(flat)
        flat.zero_()
        return s.head(wide)

    def make(width):
        convolutions = {"stem": nn.Conv2d(4, width, 1), "mix": nn.Conv2d(width, width, 1)}
        return Net(run, **convolutions, wide=nn.Linear(25 * width, 8), head=nn.Linear(8, 3))

    models, x = [make(8), make(8), make(6), make(8)], torch.randn(30, 4, 5, 5)
    together = wrap(models, x).features(x[:2])._tables[0].members
    for model, found in zip(models, together):
        alone = wrap(model, x).features(x[:2])._tables[0].members[0]
        assert len(alone.activations) == 3
        for one, other in zip(found.earlier(slice(None)), alone.earlier(slice(None)), strict=True):
            assert_close(one, other)


@pytest.mark.parametrize("where", ["model", "layer", "everywhere", "forward"])
def test_a_sequential_keeps_the_hooks_that_it_gets_after_the_fit(where):
    model, x, seen = cnn(), torch.randn(30, 4, 9, 9), []
    pe = wrap(model, x)
    expected, watched = pe.predict(x).probs, model[1] if where == "layer" else model
    if where == "forward":
        model.forward = lambda x: seen.append(model) or nn.Sequential.forward(model, x)
        found = pe.predict(x).probs
    else:
        everywhere = nn.modules.module.register_module_forward_hook
        with (everywhere if where == "everywhere" else watched.register_forward_hook)(lambda m, *_: seen.append(m)):
            found = pe.predict(x).probs
    assert seen.count(watched) == 1
    assert_close(found, expected)


def test_a_sequential_may_use_its_heads_weight_in_an_earlier_layer():
    first, head = nn.Linear(4, 4), nn.Linear(4, 4)
    first.weight = head.weight
    model, x = nn.Sequential(nn.Tanh(), first, nn.Tanh(), head, nn.LogSoftmax(1)), torch.randn(30, 4)
    assert_close(wrap(model, x).features(x)[0][:, :4], model[:3](x))
