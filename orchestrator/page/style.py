"""The page's style sheet. A colour's class sets `--c`, which fills a cell, a key or a bar."""

ERROR_SHADES = (
    "#fff8e6",
    "#fdecc0",
    "#fcd98f",
    "#f9bc63",
    "#f4984a",
    "#e5713a",
    "#b8402a",
    "#86202a",
)
EXPERT_SHADES = (
    "#c2185b",
    "#b35f12",
    "#e8a855",
    "#f5dfb8",
    "#d9e3ea",
    "#9cc3e0",
    "#4f93c9",
    "#1c528f",
)
PHASE_COLOURS = {
    "load": "#56b4e9",
    "wait": "#b4b9c2",
    "forward": "#009e73",
    "statistics": "#8fd3a8",
    "solve": "#e08a00",
    "write": "#0a62b0",
    "send": "#cc79a7",
    "evaluate": "#7a55c7",
    "snapshot": "#e3d23c",
}
SPARE_COLOURS = ("#8c564b", "#d0452b", "#17787f", "#6b7a1e")

_LAYOUT = """
:root{color-scheme:light dark;--ink:#1b2129;--soft:#5a6472;--line:#dfe3e8;--paper:#fff;
--card:#f5f7f9;--accent:#0a62b0}
@media(prefers-color-scheme:dark){:root{--ink:#e6e9ed;--soft:#9ba6b4;--line:#333b46;
--paper:#14181e;--card:#1e242c;--accent:#56b4e9}}
*{box-sizing:border-box;print-color-adjust:exact}
body{margin:0 auto;padding:28px 18px 56px;max-width:1040px;background:var(--paper);
color:var(--ink);font:15px/1.5 system-ui,sans-serif;overflow-wrap:anywhere}
h1{margin:0;font-size:26px;line-height:1.25}
h2{margin:36px 0 4px;font-size:18px}
.about,.legend,small,summary,.lanes{color:var(--soft)}
.about{margin:2px 0 12px;max-width:78ch}
.cards{display:grid;grid-template-columns:repeat(auto-fit,minmax(150px,1fr));gap:10px;margin:18px 0}
.cards>div,pre{background:var(--card);border-radius:8px;padding:12px 14px}
.cards strong{display:block;font-size:23px;line-height:1.35}
.cards small{display:block;font-size:13px}
.meter{height:6px;margin:4px 0;background:var(--line)}
.meter div{height:6px;background:var(--accent)}
pre{margin:0;white-space:pre-wrap}
ul{margin:8px 0;padding:8px 12px 8px 30px;background:var(--card);border-left:4px solid #e08a00}
.scroll{overflow-x:auto}
table{border-collapse:collapse;font-size:13px;font-variant-numeric:tabular-nums}
th,td{padding:3px 10px;text-align:right;border-bottom:1px solid var(--line);white-space:nowrap}
th{font-weight:600}
th:first-child{padding-left:0;text-align:left}
thead th{vertical-align:bottom;color:var(--soft)}
thead small{display:block;font-weight:400}
.facts td,.counts tr>:last-child{text-align:left;white-space:normal}
.facts th,.counts th,.counts td{vertical-align:top}
.counts td:last-child{min-width:260px}
.heat{width:100%}
.heat th,.heat td{padding:0 6px;border:1px solid var(--paper);text-align:center}
.heat th:first-child{width:1%;position:sticky;left:0;background:var(--paper)}
.heat td[class]{background:var(--c);color:#1b2129}
.heat td.e6,.heat td.e7{color:#fff}
details{margin-top:12px}
summary{cursor:pointer}
.legend{display:flex;flex-wrap:wrap;gap:2px 14px;margin:8px 0;font-size:13px}
.legend i{display:inline-block;width:11px;height:11px;margin-right:5px;background:var(--c)}
.lanes{display:grid;grid-template-columns:fit-content(40%) minmax(0,1fr);gap:3px 8px;
align-items:center;font-size:12px}
.lanes b{font-weight:400;white-space:nowrap;overflow:hidden;text-overflow:ellipsis}
.lanes svg{width:100%;height:22px;background:var(--card)}
.lanes path{stroke:var(--c)}
.lanes rect{fill:var(--c)}
.tight{gap:1px 8px;font-size:10px;line-height:11px}
.tight svg{height:11px}
.axis{position:relative;height:20px;font-size:11px;line-height:18px}
.axis span{position:absolute;padding-left:3px;border-left:1px solid var(--soft);white-space:nowrap}
"""


def style_sheet() -> str:
    palettes = {
        "e": ERROR_SHADES,
        "x": EXPERT_SHADES,
        "p": (*PHASE_COLOURS.values(), *SPARE_COLOURS),
    }
    return _LAYOUT + "".join(
        f".{letter}{at}{{--c:{colour}}}"
        for letter, colours in palettes.items()
        for at, colour in enumerate(colours)
    )
