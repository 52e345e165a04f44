#pragma once

#include <string_view>

namespace paceline {

/// A class that names a run, a kind of time or a kind of mark sets the colour --c, which the shapes use.
constexpr std::string_view page_style = R"(
:root { color-scheme: light dark; --ink: #1c2430; --faint: #5c6673; --rule: #dde1e6; --card: #f4f6f8; --paper: #fff; }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e4e8ee; --faint: #9aa4b2; --rule: #363d47; --card: #20252d; --paper: #15181d; }
}
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1080px;
  margin: 0 auto; padding: 16px 20px 48px; overflow-wrap: break-word; }
h1 { font-size: 15px; font-weight: 400; color: var(--faint); }
h2 { font-size: 19px; margin: 32px 0 8px; }
h3, figcaption { font-size: 15px; font-weight: 600; margin: 12px 0 4px; }
.note { color: var(--faint); font-size: 13px; margin: 6px 0; }
.columns { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(400px, 100%), 1fr)); gap: 12px 28px; }
.charts { grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); }
.columns > * { min-width: 0; }
.verdict { background: var(--card); border-left: 5px solid var(--c); padding: 6px 18px; }
.verdict h2 { font-size: 22px; margin: 8px 0; }
.verdict p { margin: 8px 0; }
.table { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: 4px 12px 4px 0; border-bottom: 1px solid var(--rule); }
thead th { font-size: 13px; font-weight: 400; color: var(--faint); }
tbody th { font-weight: 400; white-space: nowrap; }
.facts td { overflow-wrap: anywhere; }
.facts tbody th { color: var(--faint); width: 1%; min-width: 150px; }
.bar { display: flex; height: 16px; margin-top: 3px; min-width: 120px; }
.bar i, .key { background: var(--c); print-color-adjust: exact; }
td:has(.bar) { width: 30%; }
.key { display: inline-block; width: 10px; height: 10px; margin-right: 5px; }
figure { margin: 0; }
svg { width: 100%; }
svg text { font-size: 11px; fill: var(--faint); }
.grid { stroke: var(--rule); }
polyline { fill: none; stroke: var(--c); stroke-width: 1.8; stroke-linejoin: round; }
circle, rect { fill: var(--c); }
.flag { stroke: var(--c); stroke-width: 1.8; stroke-dasharray: 5 3; }
.flag.checkpoint { stroke-width: 1; stroke-dasharray: 2 3; }
.compute { --c: #3b7fc4; } .communication, .sent { --c: #e8b23a; } .waiting, .loss { --c: #d1493f; }
.received { --c: #3b7fc4; } .change { --c: #9357c9; } .checkpoint { --c: #3d9970; } .other { --c: #8a94a0; }
.run0 { --c: #3b7fc4; } .run1 { --c: #e67e22; } .run2 { --c: #3d9970; } .run3 { --c: #d1493f; } .run4 { --c: #9357c9; }
.run5 { --c: #96634f; } .run6 { --c: #dd6fb5; } .run7 { --c: #8a94a0; } .run8 { --c: #a9aa26; } .run9 { --c: #1fb1c1; }
)";

}  // namespace paceline
