"""Speech recognisers, with the hub's weights for their first layers."""

import numpy as np
import transformers

from benchmarks.families.case import Case, Selected

WHISPER = "openai/whisper-tiny"
WAV2VEC2 = "facebook/wav2vec2-base-960h"
SAMPLE_RATE = 16000
_FORMANTS_HZ = ((730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480))  # of four vowels


def vowels(seconds: float) -> np.ndarray:
    """Synthetic speech: the harmonics of a gliding pitch, shaped into four syllables a second, with a little noise."""
    time = np.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    pitch = 120 + 25 * np.sin(2 * np.pi * 0.7 * time)
    phase, harmonics = 2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE, np.arange(1, 30)[:, None]
    formants = np.array(_FORMANTS_HZ)[(4 * time).astype(int) % len(_FORMANTS_HZ)].T
    gains = sum(1 / (1 + ((harmonics * pitch - formant) / 90) ** 2) for formant in formants)
    voiced = (gains * np.sin(harmonics * phase) / harmonics).sum(axis=0) * np.sin(4 * np.pi * time) ** 2
    return (0.5 * voiced + 0.003 * np.random.default_rng(0).standard_normal(len(time))).astype(np.float32)


def _features(model: str, seconds: float) -> dict[str, np.ndarray]:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(model)
    return dict(extractor(vowels(seconds), sampling_rate=SAMPLE_RATE, return_tensors="np"))


def whisper_tiny(layers: int) -> Case:
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        WHISPER, encoder_layers=layers, decoder_layers=layers, use_cache=False
    )
    prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|> Ah, ee"
    ids = transformers.AutoTokenizer.from_pretrained(WHISPER)(prompt, add_special_tokens=False)["input_ids"]
    inputs = {"input_features": _features(WHISPER, 8)["input_features"], "decoder_input_ids": np.array([ids], np.int64)}
    inputs["decoder_attention_mask"] = np.ones_like(inputs["decoder_input_ids"])  # the legacy exporter needs one
    return Case(Selected(model, list(inputs), ["logits"]), [inputs])


def wav2vec2_base(layers: int) -> Case:
    model = transformers.Wav2Vec2ForCTC.from_pretrained(WAV2VEC2, num_hidden_layers=layers)
    inputs = {"input_values": _features(WAV2VEC2, 1)["input_values"]}
    return Case(Selected(model, list(inputs), ["logits"]), [inputs])
