import json

import pytest

from drafttable.bundle import Bundle
from drafttable.formats import TABLE_KEY
from drafttable.gain import gain_of
from drafttable.policy import Adaptation
from drafttable.verdict import OPTIONS, Load, judge
from tests.support import profile


def loads(*rows, noise=0.001):
    """Each row is tokens per second of the table, the fixed length and no speculation."""
    return [
        Load(
            concurrency=8**index,
            tokens_per_second={
                name: [mean * (1 - noise), mean * (1 + noise)] for name, mean in zip(OPTIONS, row, strict=True)
            },
        )
        for index, row in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("rows", "outcome"),
    [
        ([(100, 100, 60), (900, 700, 850)], "Table"),
        ([(70, 100, 60), (650, 900, 700)], "Fixed"),
        ([(90, 92, 100), (700, 600, 900)], "NoSpeculation"),
        # The fixed length wins two loads of three, but its one loss is the worst.
        ([(97, 100, 60), (490, 500, 400), (900, 700, 850)], "Table"),
        ([(99.5, 100, 60)], "Table"),
        ([(97, 100, 60)], "Fixed"),
    ],
)
def test_the_smallest_worst_case_loss_wins_and_a_tie_goes_to_the_table(rows, outcome):
    assert judge(loads(*rows), 2).outcome == outcome


def test_a_gap_that_noise_could_hide_is_inconclusive_and_says_why():
    verdict = judge(loads((100, 97, 40), noise=0.06), 2)
    assert verdict.outcome == "Inconclusive"
    assert "too noisy to tell the table from fixed 2" in verdict.message


def test_a_gap_wider_than_the_noise_is_still_a_verdict():
    assert judge(loads((100, 60, 40), noise=0.06), 2).outcome == "Table"


def served(*rows):
    measured = profile().replace(
        verdict=judge(loads(*rows), 2), speculative={"method": "eagle3", "num_speculative_tokens": 3}
    )
    return Bundle.build(profile=measured, speculative={}, adaptation=Adaptation())


def test_a_fixed_verdict_serves_that_length_with_no_table_and_pauses_adaptation():
    bundle = served((70, 100, 50))
    assert (bundle.plugin.form, bundle.sidecar.adaptation) == ("fixed", None)
    assert json.loads(bundle.files()["speculative-config.json"]) == {"method": "eagle3", "num_speculative_tokens": 2}
    assert "adaptation is paused" in bundle.profile.verdict.message
    assert str(gain_of(bundle.profile, bundle.table)) == "+100% vs no speculation at batch 1 (measured)"


def test_a_no_speculation_verdict_turns_it_off():
    bundle = served((70, 80, 100))
    assert (bundle.plugin.form, bundle.sidecar.adaptation, bundle.speculative_config()) == ("off", None, None)


def test_a_table_verdict_serves_the_table_and_reports_the_measured_gain():
    bundle = served((100, 100, 50), (900, 720, 800))
    assert bundle.speculative_config()[TABLE_KEY] == bundle.table.to_json()
    assert bundle.sidecar.adaptation is not None
    assert str(gain_of(bundle.profile, bundle.table)) == "+25% vs fixed 2 at batch 8 (measured)"
