"""The rules of the virtual device, each as a probe that a real GPU can run too. docs/rules.md lists them."""

from rankwise.doctor.rules import calls, device, queues, streams, waits
from rankwise.doctor.rules.rule import Rule, Topic

TOPICS: tuple[Topic, ...] = (device.TOPIC, waits.TOPIC, streams.TOPIC, calls.TOPIC, queues.TOPIC)
RULES: dict[str, Rule] = {rule.name: rule for topic in TOPICS for rule in topic.rules}

__all__ = ["RULES", "TOPICS", "Rule"]
