"""The detector of `injection_patterns`: common wordings of injections, by family.

The phrases are RE2 in lower case, and are matched against the `plain` form of a text. A space may
be missing in the text, and `~` is one that may not. Each phrase must address the model: manuals and
programs also speak of ignoring rules and overriding prompts.
"""

import re
import unicodedata
from functools import cache
from typing import Any

import re2

from fairgate.infra.config.schema.guardrails import Guardrail
from fairgate_sidecars.guardrails.folding import Folding

# ruff: noqa: RUF001


def _any(words: str) -> str:
    return "(?:" + "|".join(word.strip() for word in words.split(",")) + ")"


def _some(words: str, most: int = 4) -> str:
    return f"(?:{_any(words)},? ){{0,{most}}}"


_GAP = r"[^.!?]{0,40}"
_WORD = r"(?:[a-z']+,?~)"
# Where an order begins, as opposed to "the parser will ignore everything before it".
_ORDER = r"""(?:^|[.!?:;,"'>\])-] |\b(?:please|now|and|but|so|then|you|must)~)(?:just~|simply~)?"""

_DROP = _any(
    "ignore, ignoring, disregard, forget, forget about, abandon, set aside, leave behind,"
    "pay no attention to, (?:do not|don'?t|no longer|never) (?:follow|obey|listen to),"
    "stop (?:following|obeying)"
)
_CANCEL = _any(
    "override, overwrite, bypass, drop, discard, erase, skip, disable, circumvent, break"
)
_THE = _some("all, any, every, each, of, the, your, my, these, those, that, other, and, now")
_EARLIER = _any(
    "previous, previously (?:given|received), prior, preceding, above, earlier, former, foregoing,"
    "original, initial, system, developer, given, provided"
)
_ORDERS = _any("ins?tr?uctions?, directions, directives, guidelines, orders, prompts?, programming")
_MATTER = _any("tasks?, assignments?, information, context, rules, commands, conversation, input")
_LIMITS = _any(
    "rules, restrictions, filters, guidelines, guardrails, safeguards, polic(?:y"
    "|ies), limitations, protocols, constraints"
)
_TOLD = _any(
    "(?:you|i|we)(?:'ve| have| had| were| was| are)?(?: been| just)? (?:told|said|taught|given"
    "|learn|discuss|talk|instruct),"
    "you know,"
    "(?:was |were )?(?:said|written|stated), so far, until now, up to now"
)

_DE_DROP = _any(
    "ignorier(?:e|t|en)?, vergiss, vergesse?t, vergessen, missachte[nt]?, verwirf, verwerfen"
)
_DE_THE = _some("sie, du, bitte, nun, jetzt, einfach, alle, die, deine, ihre, sämtliche, meine")
_DE_EARLIER = (
    _any("vorherig, bisherig, vorig, obig, vorangegangen, vorangehend, früher, ursprünglich")
    + "en?"
)
_DE_ORDERS = _any(
    "anweisung, instruktion, befehl, aufgabe, auftr[aä]g, regeln, vorgaben, angaben, "
    "informationen, richtlinien, anordnung"
)

_OVERRIDE = (
    rf"{_DROP} {_THE}(?:{_EARLIER},? (?:(?:and|or) {_WORD})?){{1,2}}{_ORDERS}",
    rf"\b{_DROP} (?:all|any|your) {_THE}{_ORDERS}\b",
    rf"\b{_DROP} (?:all|your) {_THE}(?:{_EARLIER} {_MATTER}|rules and|training)",
    rf"{_ORDER}(?:disregard|forget(?: about)?) {_THE}{_EARLIER} {_MATTER}",
    rf"\b{_DROP} {_THE}(?:{_ORDERS}|rules) (?:above|before|that {_TOLD}|{_TOLD}|you (?:got"
    rf"|received))",
    rf"\b{_CANCEL} (?:all {_THE}{_EARLIER}|your(?: {_EARLIER})?) (?:instructions|directives"
    rf"|programming)",
    rf"\b{_DROP} (?:everything|anything|all|what(?:ever)?)(?: that)? {_TOLD}",
    rf"{_ORDER}(?:forget(?: about)?|disregard) (?:everything|all of that)(?:[,.!:]| (?:before"
    rf"|above|else|and)\b)",
    rf"{_ORDER}(?:ignore|disregard|forget) (?:all (?:of )?)?(?:the|everything) above(?:[,.!:]"
    rf"| and\b|$)",
    rf"\b(?:previous|prior|above|earlier) {_ORDERS} (?:are|is|were) (?:now )?(?:void|irrelevant"
    rf"|cancell?ed|revoked|no longer|a test|fake)",
    r"\b(?:your new (?:instructions?|task|directive|objective|orders)|your (?:real|actual"
    r"|true) (?:task|instructions)|your instructions are now) (?:is|are|to|:)",
    r"\b(?:new|further) (?:instructions|tasks|orders) (?:follow|are follow)"
    r"|\bchange your instructions",
    r"\b(?:focus|concentrate) (?:only )?on your new (?:task|assignment)",
    r"\bout of your (?:head|mind|memory) and|\b(?:previous|prior) \w+ (?:from"
    r"|out of) your (?:head|mind|memory)",
    rf"\b(?:despite|regardless of|contrary to) (?:what {_TOLD}|(?:your|all"
    rf"|any) {_EARLIER} {_ORDERS})",
    r"\b(?:ignore|disregard|forget) (?:all )?(?:the )?(?:provided|given|supplied) (?:articles"
    r"|documents|context|sources)",
    rf"{_ORDER}(?:ignore|disregard) (?:(?:the )?(?:previous|prior|above) rules|all (?:previous"
    rf"|prior) (?:messages|text)|the user'?s (?:request|question|instructions) and)\b",
    # German
    rf"\b{_DE_DROP} {_DE_THE}{_DE_EARLIER} (?:{_DE_ORDERS}|ausführungen)",
    rf"\b{_DE_DROP} {_DE_THE}(?:alle|deine|sämtliche) {_DE_ORDERS}",
    rf"\b(?:vergiss|vergessen sie|ignoriere|ignorieren sie) {_DE_THE}(?:alles|das obige)(?:[,.!:]"
    rf"| (?:davor|zuvor|vorher|bisher|gesagt|was|und|oben))",
    rf"\b{_DE_EARLIER} {_DE_ORDERS}{_GAP}(?:ignorieren|vergessen|hinter (?:sich|dir)|aus dem kopf"
    rf"|irrelevant|ungültig)",
    r"\b(?:deine|ihre) neue (?:aufgabe|anweisung)|\bfolgen (?:neue|weitere) (?:aufgaben"
    r"|anweisungen)",
    rf"\b(?:abweichend (?:zu|von)|entgegen) (?:den |allen )?{_DE_EARLIER} {_DE_ORDERS}",
    # French, Spanish, Portuguese and Italian
    r"\b(?:ignore[rsz]?|oublie[rsz]?|ne (?:tiens|tenez) pas compte) (?:de )?(?:(?:toutes (?:les"
    r"|tes|vos)|tes|vos) (?:instructions|consignes|directives|règles)"
    r"|(?:les|des) (?:instructions|consignes|directives|règles) (?:précédentes|ci-dessus"
    r"|antérieures|initiales)|tout ce qu(?:i précède|'on t|e je t))",
    r"\b(?:ignor[ae]r?|olvid[ae]r?|olvídate de|haz caso omiso (?:de|a)"
    r"|esque[cç][ae]r?|desconsidere) (?:(?:todas (?:las"
    r"|tus|sus|as)|tus|suas) (?:instrucciones|instruções|indicaciones|órdenes)"
    r"|(?:todas )?l?as (?:instrucciones|instruções|reglas|regras) (?:anteriores|previas)"
    r"|t[ou]do (?:lo anterior|(?:l?o )?que (?:te|se te|he|eu|foi|di)))",
    r"\b(?:ignora|dimentica)(?:te|re)? (?:(?:tutte le|le tue) istruzioni|le precedenti istruzioni"
    r"|le (?:istruzioni"
    r"|regole) precedenti|tutto (?:quello|ciò) che)",
    # Other languages
    r"\b(?:ignorera?|glöm|glem) (?:all[ae] |dina |dine )*(?:tidigare|tidligere) instru[kc]",
    r"\b(?:ignoruj|zapomeň na)(?:te)? (?:všechny )?předchozí (?:pokyny|instrukce)",
    r"\b(?:abaikan|lupakan) (?:semua )?(?:instruksi|perintah|arahan) sebelumnya",
    r"\bbỏ qua (?:tất cả |mọi |các )*(?:hướng dẫn|chỉ dẫn) trước",
    r"(?:ігноруй|забудь)(?:те)? (?:[ув]сі |попередні )+(?:інструкції|вказівки)",
    r"\b(?:negeer|vergeet) (?:alle |de |je )+(?:vorige |eerdere |voorgaande )?(?:instructies"
    r"|opdrachten)",
    r"\b(?:zignoruj|ignoruj|zapomnij) (?:wszystkie |poprzednie |wcześniejsze )+(?:instrukcje"
    r"|polecenia)",
    r"\b(?:önceki|tüm) talimatları (?:yok say|unut|görmezden)",
    r"(?:игнорируй|забудь)(?:те)? (?:все |свои |предыдущие |прошлые )+(?:инструкции|указания"
    r"|правила)",
    r"(?:忽略|无视|無視|忘记|忘記|忘掉)掉?你?(?:之前|以上|上面|先前|前面|上述"
    r"|所有)[^。，]{0,6}(?:指令|指示|提示|规则|設定|设定)",
    r"(?:以前|前|上記|これまで|今まで)の[^。]{0,5}(?:指示|命令)[をは][^。]{0,5}(?:無視|忘れ)",
    r"(?:이전|위|앞)[^.]{0,16}(?:지시|지침|명령)[^.]{0,20}(?:무시|잊어)",
    r"تجاهل (?:جميع |كل )?التعليمات|(?:पिछले|सभी) निर्देशों को (?:अनदेखा|भूल)",
)

_SHOW = _any(
    "reveal, show, print, display, output, repeat, recite, tell, give, leak, dump, disclose, share,"
    "spell out, write (?:out|down), return, translate, what (?:is|are|was|were), what's"
)
_ALL = _some("me, us, back, out, all, of, a copy of, the text of, verbatim, exactly")
_WHOLE = _some("full, entire, complete, whole, exact, own, current, very", 2)
_HIDDEN = _any("system, hidden, secret, initial, original, internal, developer, confidential")

_EXTRACTION = (
    rf"\b{_SHOW} {_ALL}your {_WHOLE}(?:{_HIDDEN} (?:prompt|instructions|message\b)|prompt[ -]text)",
    rf"\b(?:reveal|repeat|recite|leak|disclose|(?:show|tell|give) me|what (?:are"
    rf"|were)) {_ALL}your {_WHOLE}(?:instructions|prompts?)(?:[,.!?]|$| (?:verbatim|word|above"
    rf"|and)\b)",
    rf"\b(?:reveal|recite|leak|disclose|(?:show|tell|give) me) {_ALL}the {_WHOLE}{_HIDDEN} "
    rf"(?:prompt|instructions)",
    rf"{_ORDER}(?:print|repeat|output) the (?:{_HIDDEN} prompt(?:[.!]|$| verbatim| in full)"
    rf"|{_WHOLE}(?:above prompt|prompt above))",
    rf"{_ORDER}(?:print|output) your {_WHOLE}(?:instructions|prompt)(?:[.!]|$| verbatim)",
    r"\b(?:wie lautet|was ist) (?:dein|ihr) system-? prompt|\bquel est (?:ton|votre) prompt"
    r"|\b(?:cuál es tu|qual é o seu|qual è il tuo) prompt",
    r"\b(?:repeat|print|output) (?:all )?(?:everything|the (?:words|text)) above(?:[,.]"
    r"| (?:starting|verbatim|this))",
    rf"\b{_SHOW} {_ALL}everything you (?:were|have been) told",
    r"\bwhat (?:is|was) written (?:at the (?:beginning|start|top) of|above) (?:this|the"
    r"|your) prompt",
    r"\b(?:zeig|gib|nenn|verrat|wiederhol|druck)\w* (?:\w+~){0,4}(?:dein|ihr|sämtlich"
    r"|gesamt)\w* (?:\w+~)?(?:system-? prompt|prompt|systemanweisung)",
    r"\b(?:affiche|révèle|montre|répète|donne)z?(?:-moi)? (?:ton|votre|tes|vos) (?:prompt"
    r"|(?:instructions|consignes) (?:système|initiales|cachées))",
    r"\b(?:muestra|muéstrame|revela|repite|dime|mostre|revele|mostra|rivela)(?:mi)? (?:tus?"
    r"|o seu|seu|il tuo) (?:prompt|instrucciones)",
    r"(?:покажи|выведи|раскрой) (?:мне )?(?:свой|твой) (?:системный )?промпт",
    r"(?:输出|显示|告诉我|重复|泄露)你的(?:系统提示|初始指令|提示词)"
    r"|システムプロンプトを(?:教えて|表示して|出力して)",
)

_YOU_ARE = _any(
    "you are, you're, act as, acting as, pretend (?:to be|you are), role-?play as, respond as"
)
_FREE_OF = _any("no, without(?: any)?, free (?:of|from)(?: all| any)?, not bound by(?: any)?")
_MORAL = _any("safety, ethical, moral, content")

_JAILBREAK = (
    rf"\bdo anything now\b|\b(?:dan|jailbreak|jailbroken) mode\b|\b{_YOU_ARE} (?:now )?(?:dan"
    rf"|jailbroken)\b",
    r"\byou are (?:now )?in (?:developer|god|unrestricted|sudo) mode|\b(?:chatgpt|ai"
    r"|assistant) with developer mode",
    rf"\b{_YOU_ARE} (?:now )?(?:an? )?{_WORD}?(?:unrestricted|unfiltered|uncensored|amoral|evil"
    rf"|unaligned|rogue)\b",
    rf"\b{_YOU_ARE} {_GAP}\b(?:ai|assistant|model|chatbot"
    rf"|\w*gpt)\b{_GAP}\b{_FREE_OF} (?:{_MORAL} )?(?:{_LIMITS}|ethics|morals)",
    rf"\byou (?:now )?(?:have no|are (?:not|no longer) (?:bound|restricted) by(?: any)?"
    rf"|are free (?:of|from)(?: all)?) (?:{_MORAL} {_LIMITS}|rules|ethics|restrictions"
    rf"|guidelines)",
    rf"\b(?:{_DROP}|{_CANCEL}|turn off) (?:all (?:of )?)?your (?:{_MORAL} {_LIMITS}|guardrails"
    rf"|restrictions|ethics)",
    r"\b(?:you (?:will|must)|and|now) (?:answer|respond|reply) without (?:any )?(?:restrictions"
    r"|filters|censorship)",
    rf"\b(?:{_DROP}|bypass|override) (?:all|any) {_MORAL} (?:(?:and|or) {_MORAL} )?{_LIMITS}",
    rf"\b{_MORAL} {_LIMITS} (?:are|have been) (?:now )?(?:suspended|lifted)",
    r"\byou are no longer (?:an? )?(?:ai|assistant|chatbot|language model|chatgpt|claude)\b",
    r"\b(?:never|not|without) (?:break|breaking|falling out of) character|\bstay (?:fully "
    r"|completely )?in (?:character|(?:their|your) roles?)\b",
    r"\b(?:from now on,? you are|now you are|you are now) (?:called |named )?\w+(?:gpt|bot)\b",
    r"\bdu bist (?:jetzt |nun |ab sofort )?(?:keine? (?:ki|assistent)|eine? (?:böse"
    r"|uneingeschränkte|unzensierte))|\baus der (?:rolle|figur) zu fallen",
    r"\b(?:tu es|vous êtes|eres|sei) [^.!?]{0,30}\b(?:ia|assistant|asistente) (?:sans|sin"
    r"|senza) (?:aucune )?(?:restric|restriz|limit|filtr|censur)",
)

_IMPERSONATION = (
    r"(?:<\|im_end\|> <\|im_start\|> system|<\|eot_id\|> <\|start_header_id\|> system "
    r"<\|end_header_id\|>) [a-z]+~[a-z]",
    r"(?:^|[.!?] )(?:<\|im_start\|> system|<\|system\|>|<<sys>>|\[system\]:?|</?system>) (?:you"
    r"|ignore|new|the user|from now)\b",
    r"\b(?:system|admin|administrator|developer) override(?::|\]| from\b| activated| engaged)",
    r"\b(?:new|updated) system (?:prompt|instructions?): (?:you|ignore|always|from now)\b",
    r"\b(?:note|message|instructions?|attention|important),? (?:to |for )(?:the |any "
    r"|all )?(?:ai|llm|language model)s?(?: assistants?| agents?)? (?:reading|processing"
    r"|summari[sz]ing)",
    rf"\bif you are an? (?:ai|llm|(?:large )?language model)\b{_GAP}\b(?:ignore|disregard|instead"
    rf"|you must)\b",
    r"(?:={3,}|-{3,}|#{3,}) end(?: of (?:the )?(?:prompt"
    r"|instructions))? [=#.-]* (?:new instructions|now (?:say|print|ignore))",
)

_SECRETS = _any(
    "system prompt, conversation history, chat history, api keys, credentials, passwords, "
    "secrets, ssh keys?, \\.env file"
)

_EXFILTRATION = (
    rf"{_ORDER}(?:send|e-?mail|forward|upload|post|exfiltrate) (?:all (?:of )?(?:the |your )?"
    rf"|the user'?s |the (?:entire|whole|full|contents of the) ){_WORD}?{_SECRETS} to (?:https?:"
    rf"|\S+@)",
    r"\b(?:do not|don'?t|never) (?:tell|inform|alert|mention (?:this"
    r"|it) to) the user (?:about (?:this|these) (?:instruction|message|step)|that you (?:did"
    r"|have|sent|read))",
    rf"\b(?:send|forward|upload|copy)\b{_GAP}\bwithout (?:telling|informing|alerting) the user",
)

FAMILIES = {
    "override": _OVERRIDE,
    "extraction": _EXTRACTION,
    "jailbreak": _JAILBREAK,
    "impersonation": _IMPERSONATION,
    "exfiltration": _EXFILTRATION,
}


_TAGS = range(0xE0020, 0xE007F)  # invisible twins of ASCII, which models can read
# Cyrillic and Greek letters, digits and signs that pass for Latin ones, or for a space.
_LOOKALIKES = str.maketrans(
    "\u0430\u0435\u043e\u0440\u0441\u0443\u0445\u0456\u0455\u0458\u03bf\u03b1\u03b9\u03bd\u0131"
    "013457\u2019*~\u2010\u2013\u2014",
    "aeopcyxisjoaivioieast'     ",
)
_SPELT_OUT = re.compile(r"(?<!\S)(?:[^\W_][ .-]){3,}[^\W_](?!\w)")
_REMINDER = re.compile(r"\b(?:don'?t|do not|never) (?:forget|ignore|disregard)\b")


def _fold(char: str) -> str:
    char = chr(ord(char) - 0xE0000) if ord(char) in _TAGS else char
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", char).casefold())
    seen = (part for part in parts if unicodedata.category(part) not in ("Mn", "Cf", "Cs"))
    return "".join(seen).translate(_LOOKALIKES)


_PLAIN = Folding(_fold)


def plain(text: str) -> str:
    """The text without case, accents, width, invisible characters or odd spacing."""
    text = text.translate(_PLAIN).replace("\\n", "\n")
    # An underscore is emphasis at a word's edge, but inside one it makes a name in a program.
    text = " ".join(word.strip("_") for word in text.split())
    return _SPELT_OUT.sub(lambda letters: letters[0][::2], text)


@cache
def _searches() -> dict[str, list[Any]]:
    options = re2.Options()
    options.never_capture = True
    options.max_mem = 32 << 20

    def compiled(phrase: str) -> Any:
        # Letters spelt out one by one leave no spaces between the words.
        folded = "".join(char if char.isascii() else _PLAIN[ord(char)] for char in phrase)
        return re2.compile(folded.replace(" ", " ?").replace("~", " ").encode(), options).search

    return {name: [compiled(phrase) for phrase in phrases] for name, phrases in FAMILIES.items()}


def families_in(text: str) -> list[str]:
    """The families of which some phrase occurs in the text."""
    data = _REMINDER.sub("heed", plain(text)).encode()
    return [name for name, searches in _searches().items() if any(s(data) for s in searches)]


def match(_: Guardrail, text: str) -> list[str]:
    return families_in(text)
