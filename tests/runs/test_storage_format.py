"""The keys of stored files. A change that fails here needs a new format and a migration."""

import json
import re

import numpy as np
import pytest


def expand_braces(text):
    """Expands `a/{b,c}` as a shell does."""
    patterns = set(text.split())
    while pattern := next((pattern for pattern in patterns if "{" in pattern), None):
        prefix, alternatives, suffix = re.fullmatch(r"(.*)\{(.*?)\}(.*)", pattern).groups()
        patterns = patterns - {pattern} | {
            prefix + alternative + suffix for alternative in alternatives.split(",")
        }
    return patterns


def read_array_keys(path):
    with np.load(path) as archive:
        return {re.sub(r"\d+", "N", name) for name in archive.files}


ARRAY_KEYS = {
    "baseline": "gmm/{weights,means,variances} scaler/{mean,scale} temperature",
    "layerwise": """svm/N/model/{centre,vectors,owners,weights,intercepts,parameter,penalty}
        svm/N/settings/{C,degree,temperature}""",
    "sys4": """encoders/{left,right,mean}/{centre,matrix,lda/{mean,projection}}
        encoders/{left,right,mean}/{{ivector_,}scaler/{mean,scale},ubm/{weights,means,variances}}
        network/batch_stats/{first_norm,inner_norm_N,sum_norm_N,last_norm}/{mean,var}
        network/params/{first_norm,inner_norm_N,sum_norm_N,last_norm}/{scale,bias}
        network/params/{{first,inner_N,outer_N,last,output}/kernel,output/bias}""",
}


@pytest.mark.parametrize("config_name", ARRAY_KEYS)
def test_saved_model_has_the_released_keys(get_trained_run, config_name):
    index = json.loads((get_trained_run(config_name) / "model/model.json").read_text())
    assert index.keys() == expand_braces(
        "format classes notices folds parts config synthetic checksums"
    )
    assert index["format"] == 3
    common_keys = expand_braces("members classes fusion/{weights,temperature} trained_on band_hz")
    common_keys |= {"fingerprints", "recordings", "clip_s", "landmarks"}
    common_keys |= expand_braces("conditioning/{segment_s,bandwidth_hz,normalise_level}")
    if config_name != "baseline":
        common_keys |= expand_braces("familiarity/{mean,scale,whitening,centres,threshold}")
        common_keys |= expand_braces("familiarity/{durations_s,duration_factors}")
    common_keys |= {"temperatures"} if config_name == "sys4" else set()
    system_keys = {f"arrays/{path}" for path in expand_braces(ARRAY_KEYS[config_name])}
    assert (
        read_array_keys(get_trained_run(config_name) / "model/fold-1.npz")
        == common_keys | system_keys
    )


def test_saved_scores_have_the_released_keys(get_trained_run):
    assert read_array_keys(get_trained_run("baseline") / "scores.npz") == expand_braces(
        "format about folds/N/about "
        "{evaluation,folds/N/{test,tuning,evaluation}}/{clips,members,probabilities,predicted}"
    )
