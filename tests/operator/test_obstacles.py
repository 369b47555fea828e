"""Which of a pod's or its controller's events the status quotes."""

import pytest

from drafttable_operator.decide.obstacles import obstacle, refusal
from drafttable_operator.objects import timestamp
from tests.operator.samples import NOW
from tests.operator.world import World

BUSY = 'MountVolume.SetUp failed for volume "a" : failed to sync configmap cache: timed out waiting for the condition'
ABSENT = 'MountVolume.SetUp failed for volume "a" : configmap "absent" not found'
NO_SECRET = 'MountVolume.SetUp failed for volume "b" : secret "token" not found'
SUMMED_UP = "Unable to attach or mount volumes: unmounted volumes=[a]: timed out waiting for the condition"
IN_USE = 'Multi-Attach error for volume "weights" Volume is already used by pod(s) server'


def event(first_s, message, reason="FailedMount", last_s=None, count=1):
    return {
        "metadata": {"name": f"pod.{first_s:016x}", "creationTimestamp": timestamp(NOW + first_s)},
        "reason": reason,
        "message": message,
        "count": count,
        "firstTimestamp": timestamp(NOW + first_s),
        "lastTimestamp": timestamp(NOW + (last_s or first_s)),
    }


def attached(at_s, volume):
    return event(at_s, f'AttachVolume.Attach succeeded for volume "{volume}" ', "SuccessfulAttachVolume")


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        pytest.param([event(0, "assigned", "Scheduled")], None, id="no warning"),
        pytest.param([event(0, BUSY)], None, id="a busy kubelet"),
        pytest.param([event(0, BUSY, last_s=15, count=5)], BUSY, id="a kubelet that stays busy"),
        pytest.param([event(0, BUSY), event(1, ABSENT)], ABSENT, id="the cause comes second"),
        pytest.param([event(0, ABSENT), event(1, BUSY)], ABSENT, id="the cause comes first"),
        pytest.param([event(0, ABSENT), event(9, SUMMED_UP, count=9)], ABSENT, id="a summary hides no cause"),
        pytest.param([event(0, ABSENT, last_s=99), event(1, NO_SECRET)], ABSENT, id="one of two is put right"),
        pytest.param([event(0, ABSENT), event(9, "the image", "Pulling")], None, id="it is put right"),
        pytest.param([event(0, IN_USE, "FailedAttachVolume"), attached(9, "weights")], None, id="it is attached"),
        pytest.param([event(0, IN_USE, "FailedAttachVolume"), attached(9, "cache")], IN_USE, id="another is attached"),
        pytest.param([attached(0, "a"), event(1, ABSENT)], ABSENT, id="it stops further on"),
    ],
)
def test_the_cause_that_holds_now_is_quoted(events, expected):
    assert obstacle(events) == obstacle(events[::-1]) == expected


@pytest.mark.parametrize(
    ("reason", "message", "ids"),
    [
        ("FailedCreate", 'Error creating: pods "{}" is forbidden: exceeded quota: gpus', ("a-x7k2p", "a-9qz4m")),
        ("FailedCreatePodSandBox", 'failed to setup network for sandbox "{}": no address', ("a" * 64, "b" * 64)),
    ],
)
def test_another_try_with_the_same_cause_reads_the_same(reason, message, ids):
    first = event(0, message.format(ids[0]), reason)
    later = event(9, f"(combined from similar events): {message.format(ids[1])}", reason)
    assert obstacle([first, later]) == obstacle([first]) == message.replace(' "{}"', "")


def test_events_of_the_newer_api_have_their_time_and_count_elsewhere():
    series = {"count": 5, "lastObservedTime": timestamp(NOW + 9).replace("Z", ".250000Z")}
    pulled = event(0, "", "Pulled") | {"lastTimestamp": None, "eventTime": timestamp(NOW + 5)}
    assert obstacle([event(0, ABSENT), event(0, BUSY) | {"series": series}, pulled]) == BUSY


@pytest.mark.parametrize(
    ("made_s", "first_s", "last_s", "since_s"),
    [
        pytest.param(0, 10, 50, 10, id="refused ever since"),
        pytest.param(10, 10, 10, 10, id="one pod made and the next refused"),
        pytest.param(60, 10, 50, None, id="made in the end"),
        pytest.param(30, 10, 50, 50, id="made, then refused again"),
    ],
)
def test_since_when_a_stateful_sets_pods_are_refused(made_s, first_s, last_s, since_s):
    events = [event(made_s, "made", "SuccessfulCreate"), event(first_s, "denied", "FailedCreate", last_s)]
    assert refusal(events) == (since_s and (NOW + since_s, "denied"))


def test_a_refusal_that_comes_back_after_its_event_expired_is_new():
    again = event(9000, "denied", "FailedCreate") | {"firstTimestamp": timestamp(NOW)}
    assert refusal([again]) == (NOW + 9000, "denied")


def test_a_refused_claim_is_no_refused_pod():
    assert refusal([event(1, "create Pod a-0 failed error: failed to create PVC b: denied", "FailedCreate")]) is None


def test_the_status_follows_a_jobs_pod_from_a_hiccup_to_its_cause_and_past_it():
    world = World().run(30)
    [pod] = world.job_pods.values()
    pod["status"] = {"phase": "Pending"}
    world.events.append(event(0, BUSY))
    assert world.run(30).reason("Tuned") == "Tuning"
    world.events.append(event(1, ABSENT))
    assert (world.run(30).reason("Degraded"), world.message("Ready").endswith(ABSENT)) == ("JobCannotStart", True)
    world.events.append(event(60, "the image", "Pulling"))
    assert world.run(30).reason("Tuned") == "Tuning"
