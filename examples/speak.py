"""Speak a sentence with a Piper voice, which is an ONNX model.

    python -m examples.speak ["həlˈoʊ wˈɜːld."] [--output speech.wav] [--device gpu]

The sentence is in phonemes, as `espeak-ng -q --ipa -v en-us "Hello world"` prints them.
Needs onnx and huggingface_hub. The voice (64 MB) is downloaded on the first run.
"""  # noqa: RUF002

import argparse
import json
import time
import wave
from pathlib import Path

import numpy as np

import fusion as fx

MODEL, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001


def download():
    """The model's path, and its settings."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download(MODEL, VOICE), json.loads(Path(hf_hub_download(MODEL, f"{VOICE}.json")).read_text("utf-8"))


def feeds_for(phonemes, settings):
    """The voice was trained with marks at both ends, and a blank between any two symbols."""
    ids = [number for symbol in "_".join(f"^{phonemes}$") for number in settings["phoneme_id_map"][symbol]]
    scales = [settings["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32(scales)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("phonemes", nargs="?", default=SENTENCE)
    parser.add_argument("--output", default="speech.wav")
    parser.add_argument("--device", default="cpu", help="cpu, gpu, opencl or opencl:N")
    options = parser.parse_args()
    try:
        fx.set_device(options.device)
    except (fx.FusionError, ValueError) as error:
        parser.error(str(error))

    (path, settings), phonemes = download(), " ".join(options.phonemes.split())
    if unknown := set(phonemes) - set(settings["phoneme_id_map"]):
        parser.error(f"the voice has no phonemes {''.join(sorted(unknown))!r}")
    session, feeds = fx.onnx.InferenceSession(path), feeds_for(phonemes, settings)
    session.run(None, feeds)  # which compiles
    start = time.perf_counter()
    samples = session.run(None, feeds)[0].ravel()
    seconds, rate = time.perf_counter() - start, settings["audio"]["sample_rate"]
    with wave.open(options.output, "wb") as file:
        file.setparams((1, 2, rate, len(samples), "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())
    print(f"{options.output}: {len(samples) / rate:.1f} s of speech, made in {seconds:.2f} s")


if __name__ == "__main__":
    main()
