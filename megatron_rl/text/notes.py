"""The notes on a user's rows that a run's plan prints, each with the number of rows that it applies to."""

from enum import Enum


class Note(Enum):
    """Something that was done to a row, and that its author may not expect."""

    SYSTEM = "the system column is the system message"
    INPUT = "the input column follows the instruction"
    HISTORY = "the history column holds the earlier turns"
    TOOLS = "the tools column goes to the chat template"
    OPTIONS = "the chat_template_kwargs column goes to the chat template"
    ROLES = "roles such as human and gpt are read as user and assistant"
    WEIGHTS = "a message's own weight or mark decides its loss"
    ARGUMENTS = "a tool call's arguments are read from JSON text, or without Parquet's nulls"
    CONTINUED = "the prompt ends with the assistant's words, which are continued"
    MARKED_ALREADY = "the text has its own start or end token, so none is added"
    REASONING_KEPT = "the last turn's reasoning is kept in think tags, though the template would drop or misplace it"
    BOUNDS = "the loss runs from the model's own first token through its end token, not over the template's markup"
    LITERAL_TOKENS = "a message spells a control token, such as the end of a turn, which is kept as plain text"
    CONTEXT = "the column of messages is the context of chosen and rejected"
    TITLE = "the lines above the header are skipped"

    REASONING_DROPPED = "the chat template drops the reasoning of earlier turns. To train it, end a row at each turn"
    TOOLS_DROPPED = "the chat template leaves out the tools' schemas. Describe them in the system message"
    NOT_TOOLS = "the tools column is left out, since it holds no list of JSON schemas"
    SYSTEM_UNUSED = "the system column is left out, since the messages have another system message"
    INSTRUCTION_UNUSED = "the instruction column is left out. To read it with the input, remove rl.prompt_column"
    NO_TEMPLATE = "tools and chat_template_kwargs are left out, since no chat template is in use"
    NOT_ASSISTANT = "a message that is not the assistant's is marked to be trained, but only the assistant's are"
    UNMARKED = "the chat template's generation markers leave some of the assistant's text untrained"
    NO_END = "no special token ends the assistant's turn, so sampling won't stop there. Add one to the template"
    RENDERED = "the text starts with chat markup, which is put in a user's message as text. See rl.chat_template"
    GARBLED = "the tokenizer doesn't give the text back as it was. See `megatron-rl show`, and check the tokenizer"
