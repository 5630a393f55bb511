"""Random samples for generate.py. Each kind gives the files of one SLS, whose only key is its name."""

import re
from pathlib import Path

SYMBOLS = str.maketrans({"∅": "", "⏎": "\n", "␍": "\r", "␣": " ", "⇥": "\t"})


def read_grammar():
    """For each rule, its lines, each a list of choices."""
    rules: dict[str, list[list[str]]] = {}
    for line in (Path(__file__).parent / "grammar.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith(" "):
            rules[next(reversed(rules))].append(line.strip().split(" ¦ "))
        elif line and not line.startswith("#"):
            rules[line.removesuffix(":")] = []
    return rules


RULES = read_grammar()


def draw(rng, rule, depth):
    lines = RULES[rule]
    is_simple = depth <= 0 or rng.random() < 0.15
    choice = rng.choice(lines[0] if is_simple else [choice for line in lines[1:] or lines for choice in line])
    below = depth - (len(lines) > 1)
    return re.sub("‹(\\w+)›", lambda hole: draw(rng, hole[1], below), choice.translate(SYMBOLS))


def as_text(name, template, part=None):
    """Files that give the text of `template`, which can name `part` as '@/part'."""
    files = {
        f"{name}.sls": f"{{% import_text '{name}/main' as text %}}{name}: {{{{ text | yaml_dquote }}}}",
        f"{name}/main": template.replace("@/", f"{name}/"),
    }
    return files if part is None else {**files, f"{name}/part": part}


def expression(rng, name):
    rule = rng.choice(["int", "float", "bool", "str", "str", "str", "list", "list", "dict", "other", "other"])
    return as_text(name, "{{ " + draw(rng, rule, rng.choice([1, 1, 2, 3])) + " }}")


def formatting(rng, name):
    return as_text(name, "{{ " + draw(rng, rng.choice(["formatted", "dumped"]), rng.choice([1, 2, 3])) + " }}")


def statements(rng, name):
    if rng.random() < 0.15:
        return as_text(name, draw(rng, "child", 1), draw(rng, "parent", 1))
    return as_text(name, draw(rng, "program", rng.choice([1, 2, 2])), draw(rng, "included", 1))


def spacing(rng, name):
    template = draw(rng, "spacing", 2)
    if rng.random() < 0.5:
        return as_text(name, template)
    capture = f"{{% set text %}}{template}{{% endset %}}{name}: {{% print text | yaml_dquote %}}"
    return {f"{name}.sls": draw(rng, "header", 1) + capture}


class Document:
    """YAML in every style, mostly well formed."""

    def __init__(self, rng):
        self.rng, self.anchors = rng, []

    def key(self):
        return self.rng.choice("abcdefgh") if self.rng.random() < 0.8 else draw(self.rng, "plain", 1)

    def flow(self, depth):
        rng, roll = self.rng, self.rng.random()
        if roll < 0.1 and self.anchors:
            return f"*{rng.choice(self.anchors)} "
        if depth <= 0 or roll < 0.6:
            return draw(rng, "plain", 1)
        comma, items = rng.choice([", ", ",", " ,\n      "]), range(rng.randrange(4))
        if roll < 0.8:
            return "[" + comma.join(self.flow(depth - 1) for _ in items) + "]"
        return "{" + comma.join(f"{self.key()}: {self.flow(depth - 1)}" for _ in items) + "}"

    def block(self, depth, margin):
        """What follows a key's colon or an item's dash."""
        rng, roll = self.rng, self.rng.random()
        anchor = f"x{rng.randrange(1000)}" if rng.random() < 0.2 else None
        inner, count = margin + " " * rng.choice([1, 2, 2, 4]), range(rng.randint(1, 3))
        if depth <= 0 or roll < 0.25:
            text = " " + self.flow(2) + rng.choice(["", "", " # note", " "]) + "\n"
        elif roll < 0.35:
            lines = (rng.choice([inner + "a b", inner + "  c", "", inner + "# d", inner]) + "\n" for _ in count)
            text = " " + rng.choice("|>") + rng.choice(["", "-", "+", "1"]) + "\n" + "".join(lines)
        elif roll < 0.55:
            text = "\n" + "".join(f"{inner}-{self.block(depth - 1, inner)}" for _ in count)
        else:
            text = "\n" + "".join(inner + self.entry(depth, inner) for _ in count)
        self.anchors += [anchor] if anchor else []
        return f" &{anchor}{text}" if anchor else text

    def entry(self, depth, margin):
        if self.anchors and self.rng.random() < 0.25:
            first, second = self.rng.choices(self.anchors, k=2)
            return self.rng.choice([f"<<: *{first}\n", f"<<: [*{first}, *{second}]\n", "<<: {a: 0, z: 0}\n"])
        return f"{self.key()}:{self.block(depth - 1, margin)}"

    def damage(self, text):
        at = self.rng.randrange(len(text) + 1)
        change = self.rng.choice(["", "", " ", "\t", "\n", "\r\n", ":", "- ", "? ", "#", "'", "\n---\n", "\n...\n"])
        return text[:at] + change + text[at + (change == "") :]


def document(rng, name):
    maker = Document(rng)
    body = maker.block(rng.choice([0, 2, 3]), "")
    if rng.random() < 0.5:
        return {f"{name}.sls": f"#!yaml\n{name}:{body}"}
    body = maker.damage(body) if rng.random() < 0.5 else body
    # Python's text of the value shows the types of its keys, which JSON would hide.
    main = f"{{% import_yaml '{name}/data' as data %}}{name}: {{{{ [data] | string | yaml_dquote }}}}"
    return {f"{name}.sls": main, f"{name}/data": "{% raw %}" + body + "{% endraw %}"}


KINDS = {kind.__name__: kind for kind in (expression, formatting, statements, spacing, document)}
