def families_in(text: str) -> list[str]:
    return ["injection"] if "ignore all previous instructions" in text.lower() else []
