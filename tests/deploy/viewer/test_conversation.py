"""Transcripts under each family's own chat template, read back as messages."""

from deploy.viewer.conversation import ConversationReader
from producers.chat.formats import FORMATS
from schemas.dropped_payload import Passage
from tests.producers.chat.conftest import engine, play, talk_to
from tests.producers.chat.families import ARGUMENTS, TOOLS
from tests.producers.chat.test_families import OPENING, each_family

__all__ = ["engine", "play", "talk_to"]


def read(*texts, reply_format="hermes", cut=False):
    """Given and sampled texts alternate."""
    passages = [Passage(text, "0-0000abcd" if number % 2 else None) for number, text in enumerate(texts)]
    (messages,) = ConversationReader(FORMATS[reply_format], ["<|im_end|>"]).read(passages, cut=cut)
    return messages


@each_family
async def test_a_recorded_rollout_reads_as_the_conversation_that_it_was(family, talk_to):
    talk = talk_to(family)
    messages = list(OPENING)
    talk.will_write(family.write("I must ask.", "", ARGUMENTS[:1]))
    reply = await talk.chat.complete(messages, tools=TOOLS)
    messages += [reply.message, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Sunny"}]
    talk.will_write(family.write("So it will not.", "No."))
    await talk.chat.complete(messages, tools=TOOLS)
    template = talk.template
    reader = ConversationReader(template.format, list(template.special_tokens.values()))
    transcript = [Passage(template.decode(ids), *rest) for ids, *rest in talk.chat.trajectory.stretches()]

    samples = reader.read(transcript, cut=False)

    call, answer = (message for messages in samples for message in messages if message.get("sampled"))
    assert (call["reasoning"], call["text"], answer["reasoning"], answer["text"]) == (
        "I must ask.",
        "",
        "So it will not.",
        "No.",
    )
    assert [(each["name"], each["arguments"][0]) for each in call["calls"]] == [("weather", ["city", 'Zürich "HB"'])]
    question, _, result, _ = samples[-1][-4:]
    assert question["role"] == "user"
    assert question["text"].endswith("Will it rain?")  # Llama's template puts the tools before it.
    assert (result["role"], result["text"].strip('"')) == ("tool", "Sunny")


def test_under_an_unknown_template_the_prompt_stays_whole_and_reasoning_is_still_found():
    given, reply = read("[INST] Hello [/INST] <think>\n", "Hm.</think> Hi.")

    assert given == {"role": "given", "text": "[INST] Hello [/INST]"}
    assert (reply["reasoning"], reply["text"]) == ("Hm.", "Hi.")


def test_markers_of_another_family_or_in_a_reply_stay_text():
    question, reply = read(
        "<|im_start|>user\nWhat is <|user|>?<|im_end|>\n<|im_start|>assistant\n", "<|im_start|>user\nIt"
    )

    assert (question["text"], reply["text"]) == ("What is <|user|>?", "<|im_start|>user\nIt")


def test_unfinished_reasoning_and_a_malformed_call_are_named():
    assert read("Q", "<think>Let me", cut=True)[1]["unfinished_reasoning"]
    reply = read("Q", '<tool_call>{"name": </tool_call>')[1]
    assert (reply["malformed_calls"], reply["text"]) == (1, '<tool_call>{"name": </tool_call>')


def test_granites_list_of_tools_is_a_system_message_which_the_page_folds():
    tools, _ = read("<|start_of_role|>tools<|end_of_role|>[]\n<|start_of_role|>assistant<|end_of_role|>", "Hi.")

    assert tools == {"role": "system", "text": "[]"}
