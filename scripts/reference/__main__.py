from scripts.reference import DOCS, PAGES, generated

for name in PAGES:
    (DOCS / name).write_text(generated(name), encoding="utf-8")
