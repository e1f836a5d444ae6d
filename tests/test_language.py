"""A Hugging Face batch means what it means to the model's own loss."""

import pytest
import torch
import transformers

from pe_wrap import Monitor, ProbabilisticEnsemble, evaluate, train_auel

from .oracle import assert_close

TOKENS = {"vocab_size": 12, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXACT = {"prior_precision": 1e12}


def gpt2(words=12):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "initializer_range": 0.5}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**TOKENS | {"vocab_size": words}, **sizes)).eval()


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**TOKENS, **sizes)).eval()


def halves():
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in each.items()}
    return TOKENS | sizes | {"d_model": 16, "decoder_start_token_id": 1, "init_std": 0.5}


def bart():
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**halves())).eval()


def whisper():
    config = transformers.WhisperConfig(**halves(), num_mel_bins=4, max_source_positions=5, max_target_positions=16)
    return transformers.WhisperForConditionalGeneration(config).eval()


def padded(count, length, left=False):
    mask = torch.arange(length) < torch.randint(2, length + 1, (count, 1))
    mask = mask.flip(1) if left else mask
    return torch.randint(3, 12, (count, length)) * mask, mask.long()


def batch_for(model, count=30, left=False):
    tokens, mask = padded(count, 7, left)
    inputs = {"input_ids": tokens, "attention_mask": mask}
    if model.config.is_encoder_decoder:
        tokens, mask = padded(count, 5)
    inputs = {"input_features": torch.randn(count, 4, 10)} if model.main_input_name == "input_features" else inputs
    return inputs | {"labels": tokens.masked_fill(mask == 0, -100)}


def mean_loss(out, labels):
    logs = out.log_prob(labels)
    return -logs.sum() / (logs != 0).sum()


@pytest.mark.parametrize("make", [gpt2, lambda: gpt2(4200), t5, bart, whisper])
def test_log_prob_and_evaluate_give_the_models_own_loss(make, tmp_path):
    model = make()
    train, test = batch_for(model), batch_for(model)
    ProbabilisticEnsemble.from_models(model, [train], **EXACT).save(tmp_path / "pe")
    pe, own = ProbabilisticEnsemble.load(tmp_path / "pe", model), model(**test).loss.item()
    for out in (pe.predict(test), pe.predict(**test), pe.predict([test])):
        assert float(mean_loss(out, test["labels"])) == pytest.approx(own, rel=1e-4)
    assert evaluate(pe, [test]).to_dict()["test"]["pe_wrap"]["nll"] == pytest.approx(own, rel=1e-4)
    assert torch.equal(out.labels == -100, test["labels"] == -100)
    assert torch.equal(out.log_prob(test), out.log_prob(test["labels"].numpy()))


@pytest.mark.parametrize("left", [False, True])
def test_padding_counts_for_nothing_whether_or_not_the_labels_mark_it(left):
    model = gpt2()
    train, test = batch_for(model, left=left), batch_for(model, left=left)
    pe = ProbabilisticEnsemble.from_models(model, [train | {"labels": train["input_ids"]}], **EXACT)
    out, real = pe.predict(test), test["attention_mask"].bool()
    positions = (real.cumsum(1) - 1).clamp(min=0)
    logs = (
        model(**test, position_ids=positions)
        .logits.log_softmax(-1)[:, :-1]
        .gather(2, test["input_ids"][:, 1:, None])[..., 0]
    )
    expected = torch.nn.functional.pad(logs * (real[:, 1:] & real[:, :-1]), (0, 1))
    for labels in (test["labels"], test["input_ids"]):
        assert_close(out.log_prob(labels), expected, 1e-4)


def test_a_masked_prompt_leaves_the_answers_probability():
    model = gpt2()
    pe, tokens = ProbabilisticEnsemble.from_models(model, [batch_for(model)], **EXACT), torch.randint(12, (1, 7))
    labels = tokens.masked_fill(torch.arange(7) < 4, -100)
    expected = -3 * model(tokens, labels=labels).loss.item()
    assert float(pe.predict(tokens).log_prob(labels).sum()) == pytest.approx(expected, rel=1e-4)


def test_labels_that_were_shifted_by_hand_stay_so_and_the_two_forms_do_not_mix():
    model, tokens = gpt2(), torch.randint(12, (30, 7))
    shifted = torch.cat([tokens[:, 1:], torch.full((30, 1), -100)], dim=1)
    by_hand, usual = (ProbabilisticEnsemble.from_models(model, (tokens, y), **EXACT) for y in (shifted, tokens))
    assert_close(by_hand.predict(tokens).log_prob(shifted), usual.predict(tokens).log_prob(tokens))
    with pytest.raises(ValueError, match="next tokens already"):
        usual.calibrate((tokens, shifted))
    with pytest.raises(ValueError, match="labels equal the input tokens"):
        by_hand.calibrate((tokens, tokens))


def test_a_causal_predictions_own_labels_are_not_shifted_a_second_time():
    model, tokens = gpt2(), torch.randint(12, (30, 7))
    out = ProbabilisticEnsemble.from_models(model, (tokens, tokens), **EXACT).predict(tokens)
    for own, labels in ((out, out.labels), (out[3:9], out.labels[3:9])):
        with pytest.raises(ValueError, match="own labels are next tokens already"):
            own.log_prob(labels)


def test_texts_without_labels_need_no_task():
    model = gpt2()
    batch = batch_for(model, 40)
    labels = batch.pop("labels")
    out = ProbabilisticEnsemble.from_models(model, val_data=[batch]).predict(batch)
    assert float(mean_loss(out, labels)) == pytest.approx(model(**batch, labels=labels).loss.item(), rel=1e-4)


def test_a_monitor_reads_late_labels_in_the_same_form():
    model, tokens = gpt2(), torch.randint(12, (500, 1))
    for _ in range(6):
        tokens = torch.cat([tokens, torch.multinomial((3 * model(tokens).logits[:, -1]).softmax(1), 1)], dim=1)
    pe = ProbabilisticEnsemble.from_models(model, val_data=(tokens[:200], tokens[:200]))
    out, monitor = pe.predict(tokens[200:]), Monitor(pe)
    assert not monitor.update_labels(out, tokens[200:]).alarm
    assert monitor.update_labels(out, tokens[200:].roll(1, 0)).alarm


def test_a_collators_own_decoder_inputs_change_nothing():
    model = t5()
    batch = batch_for(model, 40)
    pe = ProbabilisticEnsemble.from_models(model, val_data=[batch])
    collated = batch | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(batch["labels"])}
    torch.testing.assert_close(pe.predict(collated).to_dict(), pe.predict(batch).to_dict(), equal_nan=True)
    with pytest.raises(ValueError, match="decoder") as error:
        pe.predict(batch["input_ids"])
    assert "Give the answer's tokens as labels" in " ".join(error.value.__notes__)


def test_padding_that_was_left_in_an_answer_is_refused():
    model = t5()
    batch = batch_for(model)
    with pytest.raises(ValueError, match="end in the padding token 0"):
        ProbabilisticEnsemble.from_models(model, [batch | {"labels": batch["labels"].clamp(min=0)}], **EXACT)


def test_a_transcript_that_is_not_aligned_with_the_frames_is_refused_for_that():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    frames = {"conv_dim": (8,), "conv_stride": (5,), "conv_kernel": (10,), "num_conv_pos_embedding_groups": 2}
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**TOKENS, **sizes, **frames))
    with pytest.raises(ValueError, match="trained by CTC"):
        ProbabilisticEnsemble.from_models(model, (torch.randn(8, 100), torch.randint(12, (8, 4))))


def test_train_auel_teaches_the_next_token():
    tokens = (torch.randint(12, (64, 1)) + torch.arange(6)) % 12
    pe = train_auel(gpt2, (tokens, tokens), n_members=1, epochs=40, learning_rate=0.03, **EXACT)
    assert (pe.predict(tokens).labels[:, :-1] == tokens[:, 1:]).float().mean() > 0.9
