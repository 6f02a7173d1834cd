"""Images, against transformers and its image processors."""

import base64
import io
import json
import shutil

import jax
import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.gemma4_unified import modeling_gemma4_unified as unified

import jgemma
from jgemma import JGemmaError, data
from jgemma.formats import factors
from jgemma.serve.service import Service
from jgemma.text import Tokenizer, pictures
from tests import tiny
from tests.serve.servers import serving
from tests.text.tiny import write_tokenizer

MARKS = ["<start_of_image>", "<image_soft_token>", "<end_of_image>"]
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "patch_size": 4}
ENCODER = SMALL | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
ENCODER |= {"position_embedding_size": 64, "use_clipped_linears": True, "standardize": True}
TWO_WAY = tiny.LARGE_GEMMA4 | {"use_bidirectional_attention": "vision"}
FAMILIES = {
    "gemma3": ("gemma3", tiny.GEMMA3, tiny.TOWER | SMALL | {"image_size": 32}),
    "gemma4-e": ("gemma4", tiny.CONFIGS["gemma4_text"], ENCODER),
    "gemma4-large": ("gemma4", TWO_WAY | {"hidden_size_per_layer_input": 0}, ENCODER),
    "gemma4-12b": (
        "gemma4_unified",
        TWO_WAY,
        {"patch_size": 4, "mm_embed_dim": 16, "output_proj_dims": 16},
    ),
}


def picture(width, height):
    return Image.fromarray(
        np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    )


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def asking(*images):
    parts = [{"type": "image", "image": image} for image in images]
    return [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "See"},
                *parts,
                {"type": "text", "text": "What is it?"},
            ],
        }
    ]


IMAGES = picture(50, 31), picture(20, 64)


def build(folder, name):
    family, text, vision = FAMILIES[name]
    ids = Tokenizer.from_folder(write_tokenizer(folder, extra_control=MARKS)).codec.control
    suffix = "index" if family == "gemma3" else "id"
    marks = {
        f"{x}_token_{suffix}": ids[mark]
        for x, mark in zip(("boi", "image", "eoi"), MARKS, strict=True)
    }
    more = {"mm_tokens_per_image": 16} if family == "gemma3" else {"audio_config": None}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, **marks, **more
    )
    torch.manual_seed(0)
    theirs = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    ).eval()
    for key, weight in theirs.state_dict().items():
        mean = 1.0 if "_max" in key or "norm" in key or "scal" in key else -1.0 * ("_min" in key)
        weight.normal_(mean, 0.15)
    theirs.save_pretrained(folder)
    if family == "gemma3":
        processor = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    else:
        processor = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
    processor.save_pretrained(folder)
    return jgemma.load(folder, dtype="float32"), theirs, processor


def their_log_probs(model, theirs, processor, tokens, images):
    inputs = dict(processor(list(images), return_tensors="pt")) if images else {}
    inputs.pop("num_crops", None), inputs.pop("num_soft_tokens_per_image", None)
    if images and model.config.family == "gemma4_unified":  # Its own processor needs torchvision.
        inputs = merged_patches(**inputs)
    is_image = torch.tensor(tokens[None] < 0)
    ids = torch.tensor(tokens[None]).long().masked_fill(is_image, model.tokenizer.vision.marks[1])
    kinds = {
        "token_type_ids"
        if model.config.family == "gemma3"
        else "mm_token_type_ids": is_image.long()
    }
    if model.config.family == "gemma4_unified":
        # Its `forward` would make global layers two-way too, unlike its `generate`.
        runs = unified.get_block_sequence_ids_for_mask(is_image.long(), "cpu")
        shape = theirs.config.text_config, torch.zeros(1, len(tokens), 1), None, None, None
        kinds["attention_mask"] = unified.create_masks_for_vision_model(*shape, runs)
    with torch.no_grad():
        return theirs(input_ids=ids, **inputs, **kinds).logits[0].log_softmax(-1).numpy()


def merged_patches(pixel_values, image_position_ids):
    values, places = (
        torch.zeros(len(pixel_values), 70, 432),
        torch.full((len(pixel_values), 70, 2), -1),
    )
    for index, (patches, at) in enumerate(zip(pixel_values, image_position_ids, strict=True)):
        across, down = ((at.max(0).values + 1) // 3).tolist()
        grid = patches[: across * down * 9].reshape(down, 3, across, 3, 4, 12)
        values[index, : across * down] = grid.permute(0, 2, 1, 4, 3, 5).reshape(-1, 432)
        places[index, : across * down] = torch.cartesian_prod(
            torch.arange(down), torch.arange(across)
        ).flip(1)
    return {"pixel_values": values, "image_position_ids": places}


@pytest.mark.parametrize("name", FAMILIES)
def test_rows_with_0_1_and_2_images_and_a_reply(name, tmp_path):
    model, *reference = build(tmp_path, name)
    rows = [
        {"messages": [*asking(*IMAGES[:n]), {"role": "assistant", "content": "A cat"}]}
        for n in range(3)
    ]
    losses = []
    for n, (tokens, scored) in enumerate(data.prepare(rows, model.tokenizer, max_length=512)):
        log_probs = their_log_probs(model, *reference, tokens, IMAGES[:n])
        losses += list(-log_probs[np.flatnonzero(scored) - 1, tokens[scored]])
    assert jgemma.evaluate(model, rows)["loss"] == pytest.approx(np.mean(losses), abs=1e-4)

    reply = jgemma.generate(model, asking(*IMAGES), max_new_tokens=12, logprobs=True)
    whole = np.concatenate([tokens[: reply.prompt_tokens], reply.tokens])
    log_probs = their_log_probs(model, *reference, whole, IMAGES)[reply.prompt_tokens - 1 : -1]
    np.testing.assert_allclose(reply.logprobs, log_probs.max(-1), atol=1e-4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build(tmp_path_factory.mktemp("model"), "gemma3")[0]


def test_an_image_is_two_way_inside_and_changes_nothing_before_it(model):
    row = {"messages": [*asking(*IMAGES), {"role": "assistant", "content": "A cat"}]}
    tokens = data.prepare([row], model.tokenizer, max_length=512).tokens[None]
    last = np.flatnonzero(tokens < 0)[-1]
    seen = model.see(tokens, IMAGES)
    hidden = jax.jit(lambda decoder, seen: decoder(tokens, embeddings=seen)[0])
    before, after = (hidden(model.decoder, x) for x in (seen, seen.at[0, last].add(1)))
    changed = np.flatnonzero((before != after).any(-1))
    assert changed[0] == last + 1 - model.tokenizer.vision.most_tokens


def test_autoprocessor_opens_an_export(model, tmp_path):
    base = shutil.copytree(model.source.folder, tmp_path / "base")
    names = dict(zip(("boi_token", "image_token", "eoi_token"), MARKS, strict=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, extra_special_tokens=names)
    images = transformers.Gemma3ImageProcessorPil.from_pretrained(base)
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=16).save_pretrained(base)
    out = jgemma.export(jgemma.load(base), tmp_path / "out")
    processor = transformers.AutoProcessor.from_pretrained(out, local_files_only=True)
    (ids,) = processor(text=MARKS[0], images=[IMAGES[0]])["input_ids"]
    assert list(ids).count(model.tokenizer.vision.marks[1]) == 16


def test_tuning_on_a_file_whose_images_lie_beside_it(model, tmp_path):
    rows = []
    for colour in ("red", "blue"):
        Image.new("RGB", (9, 9), colour).save(tmp_path / f"{colour}.png")
        turns = [{"from": "human", "value": "<image>"}, {"from": "gpt", "value": colour}]
        rows.append({"conversations": turns, "images": [f"{colour}.png"]})
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    tuned = jgemma.finetune(model, path, out=tmp_path / "run", steps=20, learning_rate=0.02)
    assert jgemma.evaluate(tuned, path)["loss"] < jgemma.evaluate(model, path)["loss"] - 1
    assert "image" in next(iter(data.preview(path, model.tokenizer, max_length=99))).text


@pytest.mark.parametrize(
    ("change", "limit", "cause"),
    [
        ({"images": [IMAGES[0]] * 2}, 99, "2 images, and its messages have places for 1"),
        ({}, 20, "would cut an image"),
        ({"images": [encoded(IMAGES[0])[:99]]}, 99, "Cannot read the image"),
        ({"images": ["absent.png"]}, 99, "absent.png"),
    ],
)
def test_a_bad_row_is_named_before_training(model, change, limit, cause):
    row = {
        "messages": [*asking(None), {"role": "assistant", "content": "Yes"}],
        "images": IMAGES[:1],
    }
    with pytest.raises(JGemmaError, match=rf"Row 2.*{cause}"):
        data.prepare([{"text": "a"}, row | change], model.tokenizer, max_length=limit)


def test_images_look_as_they_would_to_a_person(model):
    def seen(source):
        return pictures.pixels(source, model.tokenizer.vision)

    exif = Image.Exif()
    exif[0x0112] = 6
    turned = encoded(IMAGES[0].transpose(Image.Transpose.ROTATE_90), exif=exif)
    np.testing.assert_array_equal(seen(turned), seen(IMAGES[0]))
    assert (seen(encoded(Image.new("RGBA", (5, 5), (0, 0, 0, 0)))) == 255).all()
    for grey in (Image.new("L", (5, 5), 100), Image.new("I;16", (5, 5), 100 << 8)):
        assert (seen(encoded(grey)) == 100).all()
    with pytest.raises(JGemmaError, match="13,000 by 13,000"):
        seen(b"P4 13000 13000 ")


def test_a_text_model_refuses_images_and_every_model_refuses_audio(model, tmp_path):
    plain = Tokenizer.from_folder(write_tokenizer(tmp_path))
    with pytest.raises(JGemmaError, match="takes no images"):
        plain.encode_prompt(asking(IMAGES[0]))
    with pytest.raises(JGemmaError, match="neither text nor an image"):
        jgemma.generate(model, [{"role": "user", "content": [{"type": "audio", "audio": "a.wav"}]}])


def test_the_server_takes_data_urls_and_no_files(model, tmp_path):
    import openai

    def ask(url):
        content = [{"type": "image_url", "image_url": {"url": url}}]
        return client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": content}], max_tokens=6
        )

    IMAGES[0].save(tmp_path / "own.png")
    want = jgemma.generate(
        model, [{"role": "user", "content": asking(IMAGES[0])[0]["content"][1:2]}], max_new_tokens=6
    )
    service = Service({"m": model}, length=1024, slots=1)
    with serving(service) as client:
        url = f"data:image/png;base64,{base64.b64encode(encoded(IMAGES[0])).decode()}"
        assert ask(url).choices[0].message.content == want.text
        with pytest.raises(openai.BadRequestError, match="data URL"):
            ask(str(tmp_path / "own.png"))
    service.worker.stop()


@pytest.mark.parametrize("name", ["gemma3", "gemma4-e"])
def test_a_tuned_tower_gives_its_results_in_peft_and_merged(name, tmp_path):
    model, theirs, processor = build(tmp_path / "base", name)
    rows = [
        {"messages": [*asking(*IMAGES[:n]), {"role": "assistant", "content": "A cat."}]}
        for n in range(3)
    ]
    settings = {"tune": "vision,attention", "steps": 2, "batch_size": 2, "learning_rate": 0.05}
    tuned = jgemma.finetune(model, rows, out=tmp_path / "run", **settings)
    found = factors.extract(tuned.decoder)
    assert all(x.startswith("vision_tower.") and ".self_attn." in x for x in found)
    assert all(x.b.any() for x in found.values())

    loaded, example = (
        jgemma.load(tmp_path / "run", dtype="float32"),
        data.prepare(rows[2:], model.tokenizer, max_length=256)[0],
    )
    loss = jgemma.evaluate(loaded, rows[2:])["loss"]
    assert abs(loss - jgemma.evaluate(model, rows[2:])["loss"]) > 1e-3
    merged = type(theirs).from_pretrained(
        jgemma.export(loaded, tmp_path / "hf"), attn_implementation="eager"
    )
    in_peft = peft.PeftModel.from_pretrained(
        theirs, jgemma.export(loaded, tmp_path / "peft", format="peft")
    )
    for reference in (merged, in_peft):
        scores = their_log_probs(model, reference, processor, example.tokens, IMAGES)
        places = np.flatnonzero(example.scored)
        assert loss == pytest.approx(-scores[places - 1, example.tokens[places]].mean(), abs=1e-4)
    in_peft.save_pretrained(tmp_path / "again")
    again = jgemma.load(tmp_path / "base", adapter=tmp_path / "again", dtype="float32")
    reply = jgemma.generate(again, asking(*IMAGES), max_new_tokens=1, top_logprobs=1, temperature=0)
    assert reply.logprobs[0] == pytest.approx(scores[places[0] - 1].max(), abs=1e-4)
