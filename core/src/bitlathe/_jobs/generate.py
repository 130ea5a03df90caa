"""A checkpoint's answer to a prompt."""

from bitlathe._checkpoint.load import materialize
from bitlathe._checkpoint.verify import open_to_run
from bitlathe._data.batches import load_tokenizer
from bitlathe._data.chats import render_chat
from bitlathe._engine.device import choose_device
from bitlathe._model.files import Access
from bitlathe._model.skeleton import quiet_transformers
from bitlathe.contracts import Row
from bitlathe.errors import DataError


def answer(checkpoint: str, prompt: str, limit: int, device: str | None, access: Access) -> str:
    if not prompt.strip():
        raise DataError("The prompt is empty.")
    chosen = choose_device(device)
    opened = open_to_run(checkpoint, access)
    tokenizer = load_tokenizer(opened.files)
    text, is_chat = prompt, bool(tokenizer.chat_template)
    if is_chat:
        chat = Row(messages=[{"role": "user", "content": prompt}])
        text, _ = render_chat(tokenizer, chat, open_reply=True)
    ids = tokenizer(text, add_special_tokens=not is_chat, return_tensors="pt").input_ids.to(chosen)
    model = materialize(opened, chosen)
    with quiet_transformers():
        output = model.generate(ids, max_new_tokens=limit, do_sample=False)
    reply: str = tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
    return reply.strip() if is_chat else prompt + reply
