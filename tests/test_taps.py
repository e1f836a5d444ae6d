"""Which earlier layers novelty reads, and what it reads there."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from pe_wrap import ProbabilisticEnsemble

from .oracle import assert_close
from .problems import sentences


def wrap(model, data, val=None, **options):
    return ProbabilisticEnsemble.from_models(model, data, val, task="classification", prior_precision=1.0, **options)


def layers(pe):
    return [tap.layer for tap in pe._parts[1].members[0].fitted.head.hooks]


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
