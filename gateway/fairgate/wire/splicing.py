"""The one event that makes up nearly all of a chat stream: a piece of text, as vLLM writes it.

What matches is one whole event of valid JSON in UTF-8, with no member twice and nothing in it
but text and running totals. Cutting its bytes therefore gives exactly what decoding, patching
and encoding it would give. Anything else takes that longer way.
"""

import re

_NUMBER = rb"(?:0|[1-9][0-9]{0,17}+)"
_PLAIN = rb"[ !#-\[\]-~]"
_MULTIBYTE = (
    rb"[\xc2-\xdf][\x80-\xbf]"
    rb"|(?:\xe0[\xa0-\xbf]|[\xe1-\xec\xee\xef][\x80-\xbf]|\xed[\x80-\x9f])[\x80-\xbf]"
    rb"|(?:\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf]{2}"
)
_NAME = rb'"%b*+"' % _PLAIN
_TEXT = rb'"%b*+(?:(?:\\["\\/bfnrt]|%b)%b*+)*+"' % (_PLAIN, _MULTIBYTE, _PLAIN)

# Its groups are what comes before the model's name, and what comes between that and the usage.
match_text_event = re.compile(
    rb'(data: \{"id":%(name)b,"object":"chat\.completion\.chunk","created":%(n)b,"model":)%(name)b'
    rb'(,"choices":\[\{"index":0,"delta":\{"(?:content|reasoning|reasoning_content)":%(text)b\}'
    rb'(?:,"(?:logprobs|finish_reason|token_ids|stop_reason|routed_experts)":null)*+\}\])'
    rb',"usage":\{"prompt_tokens":%(n)b,"total_tokens":%(n)b,"completion_tokens":%(n)b'
    rb'(?:,"completion_tokens_details":null|)\}\}\n\n'
    % {b"name": _NAME, b"text": _TEXT, b"n": _NUMBER}
).fullmatch
