"""Hugging Face's models and tokenizers are read as their own library reads them."""

import copy

import pandas as pd
import peft
import polars as pl
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.optim.swa_utils import AveragedModel

from pe_wrap import ProbabilisticEnsemble

from .oracle import assert_close
from .test_docs import recipe
from .test_language import EXACT, TOKENS, bart, batch_for, gpt2, halves, mean_loss, padded, t5, whisper

wrap = ProbabilisticEnsemble.from_models
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.5}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "user", "assistant", *"abcde"]


def small(kind, head, **options):
    config = getattr(transformers, f"{kind}Config")(**TOKENS, **SIZES, **options)
    return getattr(transformers, kind + head)(config).eval()


def llama():
    return small("Llama", "ForCausalLM")


def opt():
    return small("OPT", "ForCausalLM", ffn_dim=16, init_std=0.5)


def multilingual_whisper():
    model = whisper()
    own = {"lang_to_id": {"<|en|>": 9}, "task_to_id": {"transcribe": 10}, "no_timestamps_token_id": 11}
    own |= {"is_multilingual": True, "language": "en", "task": "transcribe", "_from_model_config": False}
    vars(model.generation_config).update(own, suppress_tokens=[0, 1, 9, 10, 11], begin_suppress_tokens=None)
    return model


def trocr():
    """As in the published checkpoints, the outer config has no tokens."""
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16, "init_std": 0.5}
    parts = transformers.ViTConfig(**SIZES, image_size=8, patch_size=4), transformers.TrOCRConfig(**TOKENS, **sizes)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    return transformers.VisionEncoderDecoderModel(config).eval()


def tokenizer(**options):
    made = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}, **options)
    made.model_input_names = ["input_ids", "attention_mask"]
    return made


def texts(count=30):
    return [" ".join(WORDS[k] for k in torch.randint(7, 12, (2 + row % 5,))) for row in range(count)]


def alone(model, ids, mask):
    return torch.cat([model(row[real.bool()][None]) for row, real in zip(ids, mask)])


@pytest.mark.parametrize("make", [gpt2, opt, llama, t5, bart, multilingual_whisper, trocr])
def test_the_recipe_for_answers_gives_the_scores_of_generate(make):
    model, (ids, mask) = make(), padded(24, 6, left=True)
    inputs = {
        "input_ids": {"input_ids": ids, "attention_mask": mask},
        "input_features": {"input_features": torch.randn(24, 4, 10)},
        "pixel_values": {"pixel_values": torch.randn(24, 3, 8, 8)},
    }[model.main_input_name]
    options = {"max_new_tokens": 4, "do_sample": make is not multilingual_whisper}
    torch.manual_seed(1)
    made = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    scores = model.compute_transition_scores(made.sequences, made.logits, normalize_logits=True)
    answers = made.sequences[:, -scores.shape[1] :].tolist()
    expected = [own[: [*tokens, 2].index(2) + 1].sum() for own, tokens in zip(scores, answers)]
    torch.manual_seed(1)
    batch = recipe("answered")(model, inputs, **options)
    found = wrap(model, [batch], **EXACT).predict(batch).log_prob(batch["labels"]).sum(1)
    assert_close(found, torch.stack(expected), 1e-3)


@pytest.mark.parametrize("make", [gpt2, llama])
def test_the_recipe_for_answer_words_takes_left_padding_and_refuses_right(make):
    model, (ids, mask) = recipe("AnswerWords")(make(), [5, 6]), padded(24, 6, left=True)
    pe = wrap(model, [(ids, mask, torch.randint(2, (24,)))], **EXACT)
    assert_close(pe.predict(ids, mask).probs, alone(model, ids, mask).softmax(1), 1e-3)
    for _ in range(2):
        with pytest.raises(ValueError, match='padded on the right.*padding_side = "left"'):
            pe.predict(ids.flip(1).numpy(), mask.flip(1).numpy())


def test_left_padding_that_shifts_positions_is_mended_or_refused():
    class Last(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = gpt2()

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids, attention_mask=attention_mask).logits[:, -1, [5, 6]]

    ids, mask = padded(24, 6, left=True)
    data = [(ids, mask, torch.randint(2, (24,)))]
    with pytest.raises(ValueError, match="position_ids"):
        wrap(Last(), data)
    with pytest.raises(ValueError, match='padding_side = "right"'):
        wrap(small("Bert", "ForSequenceClassification"), data)
    model = transformers.GPT2ForSequenceClassification(gpt2().config).eval()
    expected = alone(lambda row: model(row).logits, ids, mask).softmax(1)
    assert_close(wrap(model, data, **EXACT).predict(ids, attention_mask=mask).probs, expected, 1e-3)


def test_a_transcript_without_its_prefix_is_refused():
    model, sound = multilingual_whisper(), torch.randn(24, 4, 10)
    whole = model.generate(sound, max_new_tokens=3, return_dict_in_generate=True).sequences[:, 1:]
    whole = whole.masked_fill(whole == 0, -100)
    pe = wrap(model, [{"input_features": sound, "labels": whole}], **EXACT)
    with pytest.raises(ValueError, match="prefix"):
        pe.predict(input_features=sound, labels=whole[:, 3:])


def test_a_composite_gives_its_own_loss_wherever_its_tokens_are_declared():
    model, batch = trocr(), {"pixel_values": torch.randn(24, 3, 8, 8), "labels": batch_for(t5(), 24)["labels"]}
    twin = copy.deepcopy(model)
    twin.config.decoder_start_token_id, twin.config.pad_token_id = 2, 0
    for own in (model, twin):
        found = mean_loss(wrap(own, [batch], **EXACT).predict(batch), batch["labels"])
        assert float(found) == pytest.approx(twin(**batch).loss.item(), rel=1e-4)


def test_members_with_their_classes_in_different_orders_are_refused():
    first, same, other = (
        small("Bert", "ForSequenceClassification", id2label=dict(enumerate(names))) for names in ("xyz", "XYZ", "ZYX")
    )
    data = torch.randint(3, 12, (24, 5)), torch.randint(3, (24,))
    with pytest.raises(ValueError, match=r"Members 0 and 1 .*\['x', 'z'\] in different orders"):
        wrap([first, other], data)
    with pytest.raises(ValueError, match="Members 0 and 2"):
        wrap([first, same], data).add(other, data)


@pytest.mark.parametrize("noise", [0, 1])
def test_labels_beside_embeddings_are_shifted(noise):
    model, ids = gpt2(), torch.randint(3, 12, (24, 6))
    batch = {"inputs_embeds": model.transformer.wte(ids).detach() + noise * torch.randn(24, 6, 16), "labels": ids}
    pe = wrap(model, [batch], **EXACT)
    assert float(mean_loss(pe.predict(batch), ids)) == pytest.approx(model(**batch).loss.item(), rel=1e-4)
    if not noise:
        with pytest.raises(ValueError, match="next tokens already"):
            pe.calibrate([batch | {"labels": F.pad(ids[:, 1:], (0, 1), value=-100)}])


def test_an_averaged_model_is_read_as_the_model_in_it():
    model = small("Bert", "ForSequenceClassification", num_labels=3, problem_type="multi_label_classification")
    ids, mask = padded(24, 6)
    pe = wrap(AveragedModel(model), [(ids, mask, F.one_hot(torch.randint(3, (24,))).float())], **EXACT)
    assert_close(pe.predict(ids, mask).probs, model(ids, mask).logits.sigmoid(), 1e-4)
    model = gpt2()
    batch = batch_for(model)
    found = mean_loss(wrap(AveragedModel(model), [batch], **EXACT).predict(batch), batch["labels"])
    assert float(found) == pytest.approx(model(**batch).loss.item(), rel=1e-4)


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_prompt_learning_gives_its_own_loss(kind):
    model = peft.get_peft_model(gpt2(), kind(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()
    batch = batch_for(model)
    if kind is peft.PromptTuningConfig:
        with pytest.raises(ValueError, match=r"virtual token.*labels\[:, 0\] = -100"):
            wrap(model, [batch])
        batch["labels"][:, 0] = -100
    found = mean_loss(wrap(model, [batch], **EXACT).predict(batch), batch["labels"])
    assert float(found) == pytest.approx(model(**batch).loss.item(), rel=1e-4)


@pytest.mark.filterwarnings("ignore:::peft")
def test_lora_keeps_the_positions_of_left_padding():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    model, (ids, mask) = peft.get_peft_model(gpt2(), config).eval(), padded(24, 6, left=True)
    out = wrap(model, [{"input_ids": ids, "attention_mask": mask}], **EXACT).predict(ids, mask)
    assert_close(out.probs[:, -1], alone(lambda row: model(row).logits[:, -1], ids, mask).softmax(1), 1e-3)


def test_soft_capped_logits_are_refused_by_their_setting_and_the_remedy_works():
    model = small("Gemma2", "ForCausalLM", num_key_value_heads=2, head_dim=8, final_logit_softcapping=3.0)
    ids, words = torch.randint(3, 12, (24, 6)), recipe("AnswerWords")(model, [5, 6])
    for own, labels in ((model, ids), (words, ids[:, 0] % 2)):
        with pytest.raises(ValueError, match=r"final_logit_softcapping=3.0 .*lm_head'.*Keep the setting"):
            wrap(own, (ids, labels))
    head = nn.Linear(2, 2, bias=False)
    nn.init.eye_(head.weight)
    pe = wrap(nn.Sequential(words, head), (ids, ids[:, 0] % 2), **EXACT)
    assert_close(pe.predict(ids).probs, words(ids).softmax(1), 1e-4)


@pytest.mark.parametrize("form", ["records", "names", "pair"])
def test_labels_for_each_token_are_padded_with_their_tokens(form):
    model = small("Bert", "ForTokenClassification", id2label=dict(enumerate("xyz")))
    records = [{"input_ids": tokenizer()(text)["input_ids"]} for text in texts()]
    labels = [
        model(torch.tensor([own["input_ids"]])).logits[0].softmax(1).multinomial(1)[:, 0].tolist() for own in records
    ]
    batch = transformers.DataCollatorForTokenClassification(tokenizer())(
        [own | {"labels": tags} for own, tags in zip(records, labels)]
    )
    labels = [["xyz"[tag] for tag in tags] for tags in labels] if form == "names" else labels
    data = (records, labels) if form == "pair" else [own | {"labels": tags} for own, tags in zip(records, labels)]
    found, expected = wrap(model, val_data=data, collate_fn=tokenizer()), wrap(model, val_data=[batch])
    assert found.temperature == pytest.approx(expected.temperature)
    with pytest.raises(ValueError, match="not one for each token"):
        found.calibrate((records, [tags[1:] for tags in labels]))


def test_a_source_is_not_cut_to_the_decoders_length():
    limits = {"max_encoder_position_embeddings": 16, "max_decoder_position_embeddings": 4, "attention_window": 4}
    model, sources = transformers.LEDForConditionalGeneration(transformers.LEDConfig(**halves(), **limits)), texts()
    labels = batch_for(t5())["labels"][:, :4].contiguous()
    records = [{"text": text, "labels": own[own != -100].tolist()} for text, own in zip(sources, labels)]
    expected = model.eval()(**tokenizer()(sources, padding=True, return_tensors="pt"), labels=labels).loss.item()
    out = wrap(model, records, collate_fn=tokenizer(), **EXACT).predict(records)
    assert float(mean_loss(out, labels)) == pytest.approx(expected, rel=1e-4)


def test_conversations_go_through_the_chat_template():
    own, model = tokenizer(padding_side="left"), recipe("AnswerWords")(gpt2(), [5, 6])
    chats, labels = [[{"role": "user", "content": text}] for text in texts()], torch.randint(2, (30,)).tolist()
    with pytest.raises(ValueError, match="no chat template"):
        wrap(model, (chats, labels), collate_fn=own)
    own.chat_template = "{% for m in messages %}{{m.role}} {{m.content}} {% endfor %}"
    own.chat_template += "{% if add_generation_prompt %}assistant{% endif %}"
    chats[0] = chats[0] * 2
    rows = (own.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for chat in chats)
    expected = torch.cat([model(row["input_ids"]) for row in rows]).softmax(1)
    records = [{"messages": chat, "label": label} for chat, label in zip(chats, labels)]
    for data in ((chats, labels), list(zip(chats, labels)), records, pd.DataFrame(records)):
        pe = wrap(model, data, collate_fn=own, **EXACT)
        assert_close(pe.predict(data).probs, expected, 1e-3)
    assert_close(pe.predict(chats).probs, expected, 1e-3)
    assert_close(pe.predict(chats[0]).probs, expected[:1], 1e-3)
    with pytest.raises(ValueError, match="lose its last turn"):
        pe.predict(chats[0] * 4)
    with pytest.raises(ValueError, match="list of messages"):
        pe.predict([{"role": "user", "content": "a b", "label": 1}])


def test_a_polars_frame_of_texts_is_read_as_records():
    model, frame = small("Bert", "ForSequenceClassification"), pl.DataFrame({"text": texts(), "label": [0, 1] * 15})
    expected = model(**tokenizer()(list(frame["text"]), padding=True, return_tensors="pt")).logits.softmax(1)
    assert_close(wrap(model, frame, collate_fn=tokenizer(), **EXACT).predict(frame).probs, expected, 1e-4)
