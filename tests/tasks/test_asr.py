"""Features, the E-Branchformer, its loss and its searches, in one process."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from trainnb.common.errors import TrainnbError
from trainnb.config.presets import preset
from trainnb.data.audio.decode import read_audio
from trainnb.models.speech_layers import FramePacking, RelativeAttention, sinusoids
from trainnb.models.weights import fill
from trainnb.tasks.asr.data.architecture import Architecture
from trainnb.tasks.asr.data.vocabulary import Vocabulary, train_vocabulary
from trainnb.tasks.asr.model.ctc_prefix import PrefixScorer
from trainnb.tasks.asr.model.decoder import SpeechModel
from trainnb.tasks.asr.model.encoder import FrontEnd, join_clips
from trainnb.tasks.asr.model.fbank import log_mel
from trainnb.tasks.asr.model.search import Search
from trainnb.tasks.asr.prepare import inspect, prepare
from trainnb.tasks.asr.settings import Decoding
from trainnb.tasks.asr.task import make_task
from trainnb.tasks.base import BatchSeed
from trainnb.training.runtime.devices import Device

SIZES = {
    **{"hidden_size": 32, "conv_channels": 8, "kernel_size": 7, "encoder_layers": 2, "decoder_layers": 2},
    **{"encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
}
TOKENS = Vocabulary(None, blank=0, start=1, end=2, unknown=3)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def small_task(folder, overrides=None, **parameters):
    job = preset("ebranchformer-tiny", architecture=SIZES, overrides=overrides, **{"dropout": 0, **parameters})
    task = make_task(job, folder)
    fill(model := task.build_model(), task.initial_weight)
    return task, model


def search_for(model, clips):
    joined, layout = join_clips(clips)
    states, speech = model.encoder(joined, layout), layout.packing
    return Search(model.decoder, states, model.ctc_head(states), speech, TOKENS)


def random_model(seed, vocab_size=8):
    torch.manual_seed(seed)
    return SpeechModel(Architecture(**SIZES), vocab_size).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def kaldi_features(shared):
    """The LibriSpeech clips, and kaldi-native-fbank's features of them all."""
    kaldi = pytest.importorskip("kaldi_native_fbank")
    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80
    waves, frames = [read_audio(path) for path in sorted((shared / "data/speech/LibriSpeech").rglob("*.flac"))], []
    for wave in waves:
        reference = kaldi.OnlineFbank(options)
        reference.accept_waveform(16_000, (wave * 2**15).tolist())
        reference.input_finished()
        frames += map(reference.get_frame, range(reference.num_frames_ready))
    return waves, np.stack(frames)


@pytest.mark.slow
def test_features_match_kaldi_in_every_value_given_the_same_fft(kaldi_features, monkeypatch):
    """Two float32 FFTs round a deep spectral null differently. With Kaldi's in place of torch's, nothing is exempt."""
    from kaldi_native_fbank import Rfft

    def kaldi_rfft(frames, n):
        packed = np.array(list(map(Rfft(n).compute, F.pad(frames, (0, n - frames.shape[1])).tolist())), np.float32)
        spectrum = torch.tensor(np.pad(packed, ((0, 0), (0, 2))))
        spectrum[:, n], spectrum[:, 1] = spectrum[:, 1].clone(), 0  # The last frequency is packed beside the first.
        return torch.view_as_complex(spectrum.unflatten(1, (-1, 2)))

    monkeypatch.setattr(torch.fft, "rfft", kaldi_rfft)
    waves, expected = kaldi_features
    assert np.abs(torch.cat([log_mel(wave) for wave in waves]).numpy() - expected).max() < 1e-3


def test_features_match_kaldi_outside_the_deepest_nulls(kaldi_features):
    """As they are computed for a run, about one value in 120,000 misses 1e-3, all far below their frame's peak."""
    waves, expected = kaldi_features
    gap = np.abs(torch.cat([log_mel(wave) for wave in waves]).numpy() - expected)
    decibels_down = 10 * np.log10(np.e) * (expected.max(axis=1, keepdims=True) - expected)
    assert gap[decibels_down < 70].max() < 1e-3
    assert (gap > 1e-3).mean() < 2e-5 and gap.max() < 0.03


def test_the_front_end_is_two_plain_convolutions():
    torch.manual_seed(0)
    front, clips = FrontEnd(Architecture(**SIZES)).eval(), [torch.randn(length, 80) for length in (7, 30, 8, 21)]
    expected = []
    for clip in clips:
        first = F.gelu(F.conv2d(clip[None], front.first.weight.view(-1, 1, 3, 3), front.first.bias, stride=2))
        expected.append(front.project(F.gelu(front.second(first)).permute(1, 2, 0).flatten(1)))
    torch.testing.assert_close(front(*join_clips(clips)), torch.cat(expected))


@pytest.mark.parametrize("training", [True, False])
def test_relative_attention_follows_its_definition(training):
    torch.manual_seed(0)
    attention, x = RelativeAttention(8, heads=2, dropout=0).train(training), torch.randn(5, 8)
    for bias in (attention.content_bias, attention.distance_bias):
        torch.nn.init.normal_(bias)
    query, key, value = attention.query_key_value(x).view(5, 3, 2, 4).unbind(1)
    offsets = torch.arange(5)[:, None] - torch.arange(5)
    distance = attention.distance(sinusoids(offsets.flatten(), 8)).view(5, 5, 2, 4)
    scores = torch.einsum("ihd,jhd->hij", query + attention.content_bias[:, 0], key)
    scores = scores + torch.einsum("ihd,ijhd->hij", query + attention.distance_bias[:, 0], distance)
    expected = attention.output(torch.einsum("hij,jhd->ihd", (scores / 2).softmax(-1), value).flatten(1))
    actual = attention(x, FramePacking.of([5]), sinusoids(torch.arange(4, -5, -1), 8))
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(y.sin().sum(), list(attention.parameters())) for y in (actual, expected))
    torch.testing.assert_close(*gradients)


def transcripts_by_brute_force(probs):
    """The probability of every transcript, by walking all paths."""
    totals = Counter()
    for path in itertools.product(range(probs.shape[1]), repeat=len(probs)):
        transcript = tuple(token for token, _ in itertools.groupby(path) if token != 0)
        totals[transcript] += probs[range(len(probs)), path].prod()
    return totals


@pytest.mark.parametrize("seed", range(4))
def test_ctc_prefix_scores_match_brute_force(seed):
    torch.manual_seed(seed)
    speech = FramePacking.of([5, 3, 1])
    log_probs = (2 * torch.randn(9, 4)).log_softmax(1)
    truths = [transcripts_by_brute_force(clip.exp().double().numpy()) for clip in log_probs.split(speech.lengths)]
    scorer = PrefixScorer(speech.pad(log_probs), speech.real, beams=3, blank=0, end=3)
    prefixes = [[()] * 3 for _ in truths]
    for _ in range(4):
        for truth, beams, scores in zip(truths, prefixes, scorer.scores(), strict=True):
            for prefix, actual in zip(beams, scores.exp().tolist(), strict=True):
                going_on = [sum(p for t, p in truth.items() if t[: len(prefix) + 1] == (*prefix, c)) for c in (1, 2)]
                assert actual == pytest.approx([0, *going_on, truth[(*prefix, 3)]], rel=1e-4)
        parents, tokens = torch.randint(3, (3, 3)), torch.randint(1, 3, (3, 3))
        scorer.advance(parents, tokens)
        steps = zip(prefixes, parents.tolist(), tokens.tolist(), strict=True)
        prefixes = [[(*old[p], token) for p, token in zip(ps, new, strict=True)] for old, ps, new in steps]


@pytest.mark.parametrize("seed", range(3))
def test_a_beam_of_one_is_greedy(seed):
    search = search_for(random_model(seed, vocab_size=30), [torch.randn(length, 80) for length in (60, 9, 33)])
    assert any(search.greedy_attention())
    assert search.beam(1, ctc_weight=0) == search.greedy_attention()
    assert search.beam(1, ctc_weight=0, max_length=2) == [tokens[:2] for tokens in search.greedy_attention()]


@pytest.mark.parametrize("weight", [0.3, 0.7, 1.0])
def test_a_wide_beam_finds_the_best_transcript(weight):
    found = []
    for seed in range(4):
        search = search_for(random_model(seed, vocab_size=5), [torch.randn(20, 80)])
        search = replace(search, ctc_logits=4 * torch.randn(4, 5) + 6 * F.one_hot(torch.tensor([3, 4, 3, 2])))

        def score(text, search=search):
            target, packing = torch.tensor([*text, 2]), FramePacking.of([len(text) + 1])
            logits = search.decoder(torch.tensor([1, *text]), packing, search.states, search.speech)
            ctc = F.ctc_loss(search.ctc_logits.log_softmax(1), target, [4], [len(target)], reduction="sum")
            return -(1 - weight) * F.cross_entropy(logits, target, reduction="sum") - weight * ctc

        candidates = [list(text) for length in range(4) for text in itertools.product((3, 4), repeat=length)]
        found += search.beam(16, weight)
        assert found[-1] == max(candidates, key=score)
    assert max(map(len, found)) > 1


@pytest.mark.parametrize(("beams", "weight"), [(1, 0), (1, 1), (3, 0), (3, 0.4)])
def test_a_clips_output_does_not_depend_on_its_batch_mates(beams, weight):
    model, settings = random_model(1, vocab_size=12), Decoding(num_beams=beams, ctc_weight=weight)
    clips = [torch.randn(length, 80) * scale for length, scale in ((90, 1), (7, 1), (41, 100), (26, 1))]
    together, alone = search_for(model, clips), [search_for(model, [clip]) for clip in clips]
    torch.testing.assert_close(together.states, torch.cat([search.states for search in alone]))
    assert together.run(settings) == [search.run(settings)[0] for search in alone]

    extra_turns = iter([True] * 5)  # As when another sharded worker is still decoding.
    waiting = replace(together, any_unfinished=lambda unfinished: unfinished or next(extra_turns, False))
    assert waiting.run(settings) == together.run(settings)


def gradients(task, model, inputs):
    return torch.autograd.grad(sum(task.loss(model, inputs).values()), list(model.parameters()))


def test_the_loss_is_the_documented_one_and_adds_up_over_clips(tmp_path):
    train_vocabulary(["one two three four five seven eight nine zero"] * 2, 40).save(tmp_path / "given")  # No x.
    task, model = small_task(tmp_path, {"task.tokenizer": str(tmp_path / "given")})
    examples, words = task.splits["train"], task.vocabulary
    rows = np.array([0, 1, next(row for row in range(len(examples)) if "six" in examples.reference(row))])
    expected, targets = Counter(), Counter()
    for row in rows:
        inputs, target = examples.batch(row[None], None).inputs, torch.tensor(words.encode(examples.reference(row)))
        tokens, known = torch.tensor([words.start, *target[:-1]]), target != words.unknown
        _, ctc_logits, logits = model(inputs["features"], inputs["clips"], tokens, FramePacking.of([len(tokens)]))
        lengths = [len(ctc_logits)], [int(known.sum())]
        ctc = F.ctc_loss(ctc_logits.log_softmax(1)[:, None], target[known][None], *lengths, words.blank, "mean")
        log_probs = logits.log_softmax(1)
        smoothed = -0.9 * log_probs[range(len(target)), target] - 0.1 * log_probs.mean(1)
        expected.update(ctc_loss=ctc.item(), attention_loss=smoothed[known].sum().item())
        targets.update(ctc_loss=1, attention_loss=int(known.sum()))
    assert not known.all() and "unknown to the tokenizer" in str(inspect(task.job).findings)
    batch = examples.batch(rows, None)
    assert batch.targets == targets
    assert {name: term.item() for name, term in task.loss(model, batch.inputs).items()} == pytest.approx(expected, 1e-5)
    apart = zip(*(gradients(task, model, examples.batch(row[None], None).inputs) for row in rows), strict=True)
    torch.testing.assert_close(gradients(task, model, batch.inputs), tuple(map(sum, apart)), atol=1e-4, rtol=1e-4)


def test_a_clip_too_short_for_ctc_still_trains_the_decoder(tmp_path):
    task, model = small_task(tmp_path, {"task.vocab_size": 21, "task.speeds": [2]})
    draws = (task.splits["train"].batch(np.array([row]), BatchSeed(0, 0, 1)) for row in range(160))
    batch = next(batch for batch in draws if not batch.targets["ctc_loss"])
    terms = task.loss(model, batch.inputs)
    assert terms["ctc_loss"] == 0 and terms["attention_loss"] > 0
    sum(terms.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model.decoder.head.weight.grad.any() and not model.ctc_head.weight.grad.any()


def test_augmentation_follows_the_row_the_epoch_and_the_step(tmp_path):
    def heard(speeds, batch_seed):
        task, _ = small_task(tmp_path, {"task.speeds": speeds, "task.spec_augment.from_step": 10})
        return task.splits["train"].batch(np.array([4]), batch_seed)

    plain = heard([1], None)
    assert heard([1], BatchSeed(0, 0, 10)).inputs["features"].equal(plain.inputs["features"])
    masked = [heard([1], BatchSeed(0, epoch, step)).inputs["features"] for epoch, step in ((0, 11), (0, 12), (1, 12))]
    assert not masked[0].equal(plain.inputs["features"]) and masked[0].equal(masked[1])
    assert not masked[1].equal(masked[2])
    assert heard([0.5], BatchSeed(0, 0, 1)).tokens == pytest.approx(2 * plain.tokens, abs=4)
    assert heard([0.5], None).tokens == plain.tokens


@pytest.mark.parametrize("change", [{"activation_checkpointing": True, "dropout": 0.1}, {"fast_path": False}])
def test_execution_settings_leave_the_gradients_alone(tmp_path, change):
    results = []
    for parameters in (change, {"dropout": change.get("dropout", 0)}):
        task, model = small_task(tmp_path, **parameters)
        torch.manual_seed(0)
        results.append(gradients(task, model, task.splits["train"].batch(np.arange(12), None).inputs))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_training_a_tokenizer_twice_gives_the_same_ids(shared):
    files = sorted((shared / "data/speech/LibriSpeech").rglob("*.trans.txt"))
    texts = [line.partition(" ")[2].lower() for file in files for line in file.read_text().splitlines()]
    first, *others = (train_vocabulary(texts, 200) for _ in range(4))
    assert len(first) == 200 and all(first.decode(first.encode(text)) == text for text in texts)
    assert all(other.tokenizer.get_vocab() == first.tokenizer.get_vocab() for other in others)


def test_a_run_keeps_its_tokenizer(tmp_path):
    kept = train_vocabulary(["zero one two three four five six seven eight nine"], 30)
    kept.save(tmp_path / "tokenizer")
    assert small_task(tmp_path)[0].vocabulary.tokenizer.get_vocab() == kept.tokenizer.get_vocab()


@pytest.mark.parametrize("start", ["run", "run/model", "run/checkpoints/step-1", "elsewhere/weights"])
def test_first_weights_bring_their_own_runs_tokenizer_and_no_other(tmp_path, start):
    own = train_vocabulary(["zero one two three four five six seven eight nine"], 30)
    own.save(tmp_path / "run/tokenizer")
    own.save(tmp_path / "tokenizer")
    (tmp_path / start).mkdir(parents=True, exist_ok=True)
    data = prepare(preset("ebranchformer-tiny", overrides={"init_from": str(tmp_path / start)}))
    assert (data.vocabulary.tokenizer.get_vocab() == own.tokenizer.get_vocab()) == start.startswith("run")
    assert ("has no tokenizer" in str(data.corpus.findings)) != start.startswith("run")


def test_a_model_of_another_kind_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "whisper"}')
    with pytest.raises(TrainnbError, match="is a whisper model"):
        inspect(preset("ebranchformer-tiny", model=str(tmp_path / "config.json")))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_bf16_trains_and_decodes_like_fp32(tmp_path, device):
    task, model = small_task(tmp_path)
    inputs = task.splits["train"].batch(np.arange(6), None).inputs
    expected = torch.cat([gradient.flatten() for gradient in gradients(task, model, inputs)])
    inputs = Device(torch.device(device), "gloo").put(inputs)
    with torch.autocast(device, torch.bfloat16):
        actual = torch.cat([gradient.flatten() for gradient in gradients(task, model.to(device), inputs)])
        with torch.no_grad():
            assert len(task.predict(model.eval(), inputs, bool)) == 6
    assert F.cosine_similarity(actual.cpu(), expected, dim=0) > 0.99
