var se=[{shapes:2,typeLimit:260,bars:!0},{shapes:1,typeLimit:260,bars:!0},{shapes:1,typeLimit:260,bars:!1},{shapes:1,typeLimit:90,
bars:!1},{shapes:1,typeLimit:0,bars:!1}],P=class{context=document.createElement("canvas").getContext("2d");known=new Map;width(e,t){
let i=`${t}|${e}`,s=this.known.get(i);return s===void 0&&(this.context.font=t,s=Math.ceil(this.context.measureText(e).width),
this.known.set(i,s)),s}};function V(n,e,t,i,s){let o=s.fontFamily,a=`11.5px ${s.getPropertyValue("--yax-mono")}`,l=(p,f)=>n.
reduce((d,y)=>Math.max(d,f(y)),p),c=l(90,({row:p,level:f})=>{let d=p.badges.reduce((y,[,m])=>y+i.width(m,`600 10.5px ${o}`)+
16,0);return 28+f*14+i.width(p.name,`600 12.5px ${o}`)+d+(p.hits?32:0)}),u=l(40,({row:p})=>14+i.width(p.type,`12.5px ${o}`)),
h=se.map(p=>{let f=b=>i.width(oe(b,p.shapes),a),d=p.bars?88:46,y=p.bars?1:.1,m=[[l(40,({row:b})=>f(b.ins)),.1],[l(50,({row:b})=>f(
b.outs))+20,.3],[d,y],[d,y]];p.typeLimit&&m.unshift([Math.min(u,p.typeLimit),u>p.typeLimit?20:.5]),e&&m.push([72,y/2]);let S=[
[Math.min(c,420,Math.max(t*.6,150))-8,1],...m],_=S.reduce((b,[H])=>b+H+14,0),ne=Math.max(0,t-_)/S.reduce((b,[,H])=>b+H,0),
ie=S.map(([b,H])=>`${b+14+Math.floor(H*ne)}px`).join(" ");return{...p,types:p.typeLimit>0,template:ie,width:_}});return h.
find(p=>p.width<=t)??h.at(-1)}function oe([n,e],t){let i=n.slice(0,t).map(([s,o])=>`${s}[${o}]`);return[...i,...e>i.length?
[`+${e-i.length}`]:[]].join(" ")}function r(n,e,t=[],i={}){let s=document.createElement(n);return e&&(s.className=e.replace(/\S+/g,"yax-$&")),w(s,t),k(s,
i),s}function w(n,e){n.replaceChildren(...e.filter(t=>t!==null&&t!==!1))}function k(n,e){for(let[t,i]of Object.entries(e))
n.setAttribute(t,String(i))}function g(n,e,t){let i=r("button","button",e,{type:"button",title:n});return i.textContent||
i.setAttribute("aria-label",n),i.addEventListener("click",t),i}var re={right:"M6 4l4 4-4 4",up:"M4 10l4-4 4 4",down:"M4 \
6l4 4 4-4",close:"M4 4l8 8M12 4l-8 8",search:"M10.5 10.5L14 14M11.5 7a4.5 4.5 0 1 1-9 0a4.5 4.5 0 0 1 9 0",copy:"M6 6h7v\
7H6zM3.5 10H3V3h7v.5",plus:"M8 3.5v9M3.5 8h9",minus:"M3.5 8h9",fit:"M3 6V3h3M10 3h3v3M13 10v3h-3M6 13H3v-3",download:"M8\
 2.5v8M4.5 7.5L8 11l3.5-3.5M3 13.5h10",more:"M3.5 8h.5M7.75 8h.5M12 8h.5"};function v(n){let e="http://www.w3.org/2000/s\
vg",t=document.createElementNS(e,"svg");return k(t,{viewBox:"0 0 16 16",class:"yax-icon","aria-hidden":!0}),t.appendChild(
document.createElementNS(e,"path")).setAttribute("d",re[n]),t}function A([n,e]){let t=/^(f|bf)/.test(n)?/(32|64)$/.test(n)?"float":"half":"whole";return r("span","shape",[r("span",t,
[n]),`[${e}]`])}function D(n){if(n===null)return null;let e=r("span","swatch");return e.style.setProperty("--yax-hue",String(
n)),e}function G({row:n,level:e},t,i){let s=r("span","guides");return s.style.width=`${e*14}px`,[L("name",[s,r("span","t\
wisty",[n.opens&&v(n.kind==="more"?"more":"right")]),r("span","label",[n.name],{title:n.type?`${n.name}: ${n.type}`:n.name}),
...n.badges.map(([a,l])=>r("span",`badge badge-${a}`,[l])),n.hits>0&&r("span","hits",[n.hits>999?"999+":String(n.hits)],
{title:"Matches inside"})]),...t.types?[L("type",[D(n.hue),r("span","label",[n.type],{title:n.type})])]:[],j("in",n.ins,
t.shapes),j(n.outs[1]?"out to":"out",n.outs,t.shapes),z("params",n.params,t.bars),z("flops",n.flops,t.bars),...i?[le(n.heat)]:
[]]}function L(n,e){return r("div",`cell ${n}`,e,{role:"gridcell"})}function j(n,[e,t],i){let s=e.slice(0,i),o=t-s.length,
a=`${o} more. Click the row to see all.`;return L(n,[...s.flatMap(l=>[A(l)," "]),o>0&&r("span","rest",[`+${o}`],{title:a})])}
function z(n,[e,t],i){let s=t>0&&r("span","bar"),o=L(`amount ${n} ${i?"beside":"under"}`,[r("span","number",[e]),s]);return o.
style.setProperty("--yax-share",String(t)),t&&(o.title=`${(100*t).toPrecision(3)}% of the whole`),o}function le(n){if(!n)
return L("heat",[]);let[e,t,i]=n,s=L("heat",[r("span",i?"glow":"glow inherited",[e])]);return s.style.setProperty("--yax\
-share",String(t)),i||(s.title="The largest value inside"),s}var ce=560;function B(n,e,t){let i=r("div","tensor"),s=r("span","note",[],{role:"status"}),o=0;async function a(c,u,h){let p=++o;
for(let m of l)m.setAttribute("aria-pressed",String(m.textContent===c));s.textContent="Computing\u2026",i.setAttribute("\
aria-busy","true");let f=await n.kernel.call("tensor",{key:e,kind:c,index:u,starts:h}).catch(m=>m);if(p!==o)return;s.textContent=
"",i.setAttribute("aria-busy","false");let d=i.querySelector(":focus");d&&l[t.indexOf(c)]?.focus({preventScroll:!0}),w(i,
f instanceof Error?[r("div","tensor-error",[f.message])]:pe(f,(...m)=>a(c,...m))),[...i.querySelectorAll("[aria-label]")].
find(m=>m.ariaLabel===d?.ariaLabel)?.focus({preventScroll:!0})}let l=t.map(c=>g(`Compute and draw: ${c}`,[c],()=>a(c,null,
null)));return r("div","tensors",[r("div","copies",[...l,s]),i])}function pe(n,e){let t=r("select","tensor-choice",n.choices.
map(o=>r("option","",[o])),{"aria-label":"Array"});t.selectedIndex=n.index,t.addEventListener("change",()=>e(t.selectedIndex,
null));let i=n.axes.map(({name:o,size:a,start:l,length:c},u)=>{if(c===a)return!1;let h=r("input","tensor-start",[],{type:"\
number",min:0,max:a-c,value:l,"aria-label":`Start of ${o}`});return h.addEventListener("change",()=>e(n.index,n.axes.map(
(p,f)=>f===u?Math.round(h.valueAsNumber)||0:p.start))),r("label","key",[o,h,`${c>1?`to ${l+c-1} `:""}of ${a.toLocaleString(
"en")}`])}),s=n.figures.map(([o,a])=>r("span","",[`${a} `,r("span","figure",[o])]));return[r("div","tensor-controls",[n.
choices.length>1?t:r("span","value",[t.value]),...i]),r("div","tensor-body",[he(n.page),r("div","tensor-summary",[n.histogram&&
ue(n.histogram),r("div","figures",s)])]),!!n.note&&r("div","note",[n.note])]}function he(n){let e=r("iframe","tensor-pic\
ture",[],{sandbox:"allow-scripts",srcdoc:n,title:"The array",tabindex:-1}),t=({source:i,data:s})=>{e.isConnected?i===e.contentWindow&&
(e.style.height=`${Math.min(ce,Number(s.height)+16)}px`):window.removeEventListener("message",t)};return window.addEventListener(
"message",t),e}function ue({low:n,high:e,counts:t}){let i=Math.log1p(Math.max(...t)),s=t.map(o=>{let a=r("span","",[],{title:o.
toLocaleString("en")});return a.style.height=`${100*Math.log1p(o)/i}%`,a});return r("div","",[r("div","histogram",s,{role:"\
img","aria-label":`Histogram from ${n} to ${e}`}),r("div","histogram-axis",[r("span","",[n]),r("span","",["log count"]),
r("span","",[e])])])}function W(n,e){let t=r("div","panel-content"),i=r("div","panel",[t],{role:"region","aria-label":"Details"}),s=null;return n.
watch(()=>{let{details:o}=n;if(i.hidden=!o,i.setAttribute("aria-busy",String(o?.key!==n.picked.at(-1))),o===s)return;s=o,
i.matches(":focus-within")&&e(),w(t,o?de(n,o):[]),t.scrollTop=0;let a=t.querySelector(".yax-marked");a?.parentElement?.scrollTo(
{top:a.offsetTop-100})}),i}function de(n,e){let t=({key:a,label:l})=>g("Go to this node",[l],()=>n.jump([a])),i=[M("Inpu\
ts",T(e.inputs,A)),M("Outputs",T(e.outputs,A)),M("Producers",T(e.producers,t)),M("Consumers",T(e.consumers,t))],s=T(e.weights,
a=>M(a.name,[A(a.shape),...a.notes.map(l=>r("span","badge",[l]))])),o=a=>a.map(([l,c])=>M(l,[r("span","value",[c])]));return[
me(n,e),E("Values",e.drawable.length?[B(n,e.key,e.drawable)]:[]),E("Measured",e.measured?[fe(e.measured)]:[]),E("Dataflo\
w",i),E("Weights",s),E("Fields",o(e.fields)),E("Source",e.source?ge(e.source):[]),E("Attributes",o(e.attrs))]}function me(n,e){
return r("div","panel-head",[r("div","title",[D(e.hue),r("span","title-name",[e.name]),r("span","title-type",[e.type]),g(
"Close (Escape)",[v("close")],()=>n.pick([]))]),!!e.note&&r("div","note",[e.note]),r("div","xpath",[e.xpath]),r("div","c\
opies",[q("XPath",e.xpath),q("All like it",e.like),q("%%yax cell",e.cell)]),r("div","figures",e.figures.map(([t,i])=>r("\
span","",[r("span","figure",[t]),` ${i}`])))])}function q(n,e){let t=r("span","",[n]),i=g(`Copy: ${e}`,[v("copy"),t],()=>{
let s=r("textarea","offstage",[e]);i.after(s),s.select(),t.textContent=document.execCommand("copy")?"Copied":"Not allowe\
d",s.remove(),i.focus(),window.setTimeout(()=>t.textContent=n,1200)});return i}function E(n,e){return e.some(Boolean)?r(
"div","section",[r("div","section-title",[n]),...e],{role:"group","aria-label":n}):null}function M(n,e){return e.length?
r("div","pair",[r("span","key",[n]),r("span","values",e)]):null}function T([n,e],t){return[...n.flatMap(i=>t(i)??[]),...e?
[r("span","rest",[`and ${e.toLocaleString("en")} more`])]:[]]}function fe({columns:n,rows:e}){let t=(i,s)=>r("div","line",
s.map(o=>r("span",i,[o])));return r("div","measured",[t("key",n),...T(e,i=>t("value",i))])}function ge({place:n,lines:e,
marked:t}){let i=([o,a])=>o?r("span",`token token-${o}`,[a]):a,s=e.map((o,a)=>r("div",a===t?"marked":"",[...o.map(i),`
`]));return[r("div","note",[n]),r("div","code",s,{tabindex:0})]}var I=16,ye=.85,F=60,ve=4,C=class{sheet=r("div","sheet");element=r("div","canvas",[this.sheet],{tabindex:0,role:"img","a\
ria-label":"Dataflow graph"});x=0;y=0;scale=1;constructor(){this.element.addEventListener("pointerdown",e=>this.drag(e)),
this.element.addEventListener("keydown",e=>this.press(e)),this.element.addEventListener("wheel",e=>this.wheel(e),{passive:!1})}show(e){
w(this.sheet,[e]),this.fit(ye)}fit(e=0){let{clientWidth:t,clientHeight:i}=this.element,{offsetWidth:s,offsetHeight:o}=this.
sheet;if(!s)return;let a=Math.min(1.25,(t-2*I)/s);this.scale=Math.min(a,Math.max(e,(i-2*I)/o));let l=Math.max(I,(i-o*this.
scale)/2);this.moveTo((t-s*this.scale)/2,l)}zoom(e,t=this.element.clientWidth/2,i=this.element.clientHeight/2){let s=Math.
min(8,Math.max(.02,this.scale*e))/this.scale;this.scale*=s,this.moveTo(t-(t-this.x)*s,i-(i-this.y)*s)}moveTo(e,t){[this.
x,this.y]=[e,t],this.sheet.style.transform=`translate(${e}px, ${t}px) scale(${this.scale})`}drag(e){if(e.button!==0)return;
let{x:t,y:i}=this,s=new AbortController,o=l=>{let[c,u]=[l.clientX-e.clientX,l.clientY-e.clientY];Math.hypot(c,u)>ve&&this.
element.setPointerCapture(e.pointerId),this.element.hasPointerCapture(e.pointerId)&&this.moveTo(t+c,i+u)},a={signal:s.signal};
window.addEventListener("pointermove",o,a),window.addEventListener("pointerup",()=>s.abort(),a),window.addEventListener(
"pointercancel",()=>s.abort(),a)}wheel(e){let t=e.ctrlKey||e.metaKey;if(!t&&!this.element.matches(":focus"))return;if(e.
preventDefault(),!t)return this.moveTo(this.x-e.deltaX,this.y-e.deltaY);let i=this.element.getBoundingClientRect(),s=Math.
max(-50,Math.min(50,e.deltaY));this.zoom(Math.exp(-s/200),e.clientX-i.left,e.clientY-i.top)}press(e){let t=(o,a)=>()=>this.
moveTo(this.x+o*F,this.y+a*F),s={ArrowLeft:t(1,0),ArrowRight:t(-1,0),ArrowUp:t(0,1),ArrowDown:t(0,-1),"+":()=>this.zoom(
1.25),"=":()=>this.zoom(1.25),"-":()=>this.zoom(.8),0:()=>this.fit()}[e.key];!s||e.ctrlKey||e.metaKey||(e.preventDefault(),
s())}};var we=[1,2,3,4,5,6];function U(n){let e=new C,t=null,i="",s=r("span","graph-title"),o=r("div","answer error",[],{role:"\
alert"}),a=[new Option("Depth: auto",""),...we.map(d=>new Option(`Depth: ${d}`,String(d)))],l=r("select","chooser",a,{"a\
ria-label":"Depth"}),c=g("Draw what holds this",[v("up")],()=>t?.parent&&n.jump([t.parent])),u=g("Download as SVG",[v("d\
ownload"),"SVG"],()=>t&&ke(t)),h=r("div","graph",[r("div","graph-bar",[c,s,l,g("Zoom out (-)",[v("minus")],()=>e.zoom(.8)),
g("Zoom in (+)",[v("plus")],()=>e.zoom(1.25)),g("Fit (0)",[v("fit")],()=>e.fit()),u]),o,e.element]);async function p(d){
let y=i=JSON.stringify(d);h.setAttribute("aria-busy","true");let m=await n.kernel.call("graph",d).catch(S=>S);y===i&&(h.
setAttribute("aria-busy","false"),t=m instanceof Error?null:m,o.textContent=m instanceof Error?m.message:"",s.textContent=
t?.title??"",c.matches(":focus")&&e.element.focus({preventScroll:!0}),c.disabled=!t?.parent,u.disabled=!t,e.show(t&&be(t.
svg)))}function f(){h.hidden=n.tab!=="graph";let d={query:n.page.view.query,key:n.picked.at(-1)??"0",depth:Number(l.value)||
null};!h.hidden&&JSON.stringify(d)!==i&&p(d)}return e.element.addEventListener("click",async d=>{let y=d.target.closest(
"a")?.getAttribute("xlink:title"),m=y&&await n.kernel.call("locate",{xpath:y});m&&n.jump([m])}),l.addEventListener("chan\
ge",f),n.watch(f),{element:h,canvas:e.element}}function be(n){let e=new DOMParser().parseFromString(n,"image/svg+xml").documentElement;
for(let t of e.querySelectorAll("g[id]"))t.removeAttribute("id");for(let t of e.querySelectorAll("title"))t.remove();return document.
importNode(e,!0)}function ke({svg:n,title:e}){let t=URL.createObjectURL(new Blob([n],{type:"image/svg+xml"}));r("a","",[],
{href:t,download:`${e.replace(/[^\p{L}\p{N}]+/gu,"_")}.svg`}).click(),window.setTimeout(()=>URL.revokeObjectURL(t),6e4)}function K(n,e,t){let{key:i,kind:s}=e.row;if(s==="more"||s==="range")return n.setOpen(e.row,!e.open);let o=n.picked.filter(
a=>a!==i);n.pick(t?o.length<n.picked.length?o:[...o,i]:[i])}function X(n,e,t){let{lines:i}=n,s=i.findIndex(c=>c.row.key===
n.cursor),o=i[s];if(!o||e.altKey||e.shiftKey&&e.key==="Enter")return!1;let a=c=>n.moveTo(i[Math.max(0,Math.min(i.length-
1,c))]),l={ArrowDown:()=>a(s+1),ArrowUp:()=>a(s-1),PageDown:()=>a(s+t),PageUp:()=>a(s-t),Home:()=>a(0),End:()=>a(i.length),
ArrowRight:()=>o.open?a(o.loading?s:s+1):n.setOpen(o.row,!0),ArrowLeft:()=>o.open?n.setOpen(o.row,!1):n.moveTo(o.parent),
Enter:()=>K(n,o,!1)," ":()=>K(n,o,e.ctrlKey||e.shiftKey),"*":()=>i.forEach(c=>c.parent===o.parent&&!c.open&&n.setOpen(c.
row,!0))};return l[e.key]?.(),e.key in l}function Y(n,e){let t=s=>{let o=(s.ctrlKey||s.metaKey)&&s.key==="s",a=s.shiftKey&&
s.key==="Enter"&&s.target!==e;return!o&&!a},i=s=>{let o=s.target;n.contains(o)&&o.toggleAttribute("data-lm-suppress-shor\
tcuts",t(s))};return n.addEventListener("keydown",s=>t(s)&&s.stopPropagation()),window.addEventListener("keydown",i,!0),
()=>window.removeEventListener("keydown",i,!0)}var N=class{constructor(e,t){this.model=e;this.onHealth=t;e.on("msg:custom",i=>this.receive(i)),e.on("comm_live_update",
()=>this.setHealth("gone")),e.on("comm:close",()=>this.setHealth("gone"))}model;onHealth;health="ready";prefix=Math.random().
toString(36).slice(2);sent=0;waiting=new Map;timer;call(e,t){let i=`${this.prefix}-${this.sent++}`;return new Promise((s,o)=>{
this.waiting.set(i,({result:a,error:l})=>l===void 0?s(a):o(new Error(l))),this.timer??=window.setInterval(()=>this.worry(),
700),this.attempt(()=>this.model.send({id:i,name:e,args:t}))})}share(e,t){this.model.set(e,t),this.attempt(()=>this.model.
save_changes())}dispose(){window.clearInterval(this.timer),this.timer=void 0}attempt(e){try{e()}catch{this.setHealth("go\
ne")}}receive(e){let t=this.waiting.get(e.id);t&&(this.waiting.delete(e.id),this.waiting.size||this.dispose(),this.setHealth(
"ready"),t(e))}worry(){let e=this.model.widget_manager?.kernel,t=this.health==="gone"||e===null||/dead|restarting/.test(
e?.status??"");this.setHealth(t?"gone":"busy")}setHealth(e){e!==this.health&&(this.health=e,this.onHealth())}};var R=class{kernel;opening;view;page;lines=[];picked;details;cursor;seeking=!0;match=0;tab="tree";failure="";open;borrowed=new Set;listeners=[];requested=new Set;fetching=!1;queued=null;constructor(e){
this.kernel=new N(e,()=>this.changed()),this.opening=e.get("_opening"),this.page={...this.opening.page,lists:{...this.opening.
page.lists}},this.view=this.page.view,this.open=new Set(this.opening.open),this.borrow(this.page.revealed),this.details=
this.opening.details,this.picked=this.details?[this.details.key]:[],this.cursor=this.page.target??"0",this.unfold();let t=()=>{
this.search(e.get("query"));let i=e.get("_picked");i.join()!==this.picked.join()&&this.jump(i)};e.on("change:query",()=>this.
search(e.get("query"))),e.on("change:_picked",t),t()}watch(e){this.listeners.push(e),e()}search(e){e!==this.view.query&&
(this.match=0,this.look({query:e},{match:0,spread:!0}),this.kernel.share("query",e))}step(e){let t=this.page.found.count;
t&&(this.match=(this.match+e+t)%t,this.look({},{match:this.match}))}look(e,t={}){this.view={...this.view,...e},this.queued=
{...this.queued?.spread&&{spread:!0,match:this.match},...t},this.changed(),this.fetching||this.fetchPages()}togglePrimitives(){
let e=this.lines.filter(t=>t.open).map(t=>t.row.key);this.look({primitives:!this.view.primitives,pinned:[]},{keep:e,reveal:this.
cursor})}showTab(e){this.tab=e,this.seeking=!0,this.changed()}moveTo(e){e&&(this.cursor=e.row.key,this.seeking=!0,this.changed())}setOpen(e,t){
e.opens&&(this.borrowed.clear(),t?this.expand(e):this.open.delete(e.key),this.unfold())}pick(e){this.borrowed.clear(),this.
picked=e,this.kernel.share("_picked",e);let t=e.at(-1);t===void 0?this.details=null:t!==this.details?.key&&this.fetchDetails(
t),this.changed()}jump(e){let t=e.at(-1);t!==void 0&&this.look({pinned:e},{reveal:t}),this.pick(e)}expand(e){this.open.add(
e.key);let t=e.kind==="run"?this.page.lists[e.key]:void 0;for(let i of t??[])i.kind==="more"&&this.open.add(i.key)}async fetchChildren(e){
let t=this.page;this.requested.add(e);let i=await this.ask("children",{view:t.view,key:e.key});this.requested.delete(e),
t===this.page&&(t.lists={...i,...t.lists},i?.[e.key]?this.open.has(e.key)&&this.expand(e):this.open.delete(e.key),this.unfold())}async fetchDetails(e){
let t=await this.ask("details",{key:e,column:this.view.column});e===this.picked.at(-1)&&(this.seeking||=!this.details,this.
details=t,this.changed())}async fetchPages(){for(this.fetching=!0;this.queued;){let e=this.queued;this.queued=null;let t=await this.
ask("page",{view:this.view,open:[...this.open],...e});t&&this.adopt(t,e)}this.fetching=!1,this.changed()}adopt(e,t){let{
primitives:i,only:s,column:o}=this.page.view;if(e.found.error&&e.view.primitives===i&&e.view.only===s&&e.view.column===o){
this.page.found=e.found;return}if(t.spread){for(let a of this.borrowed)this.open.delete(a);this.borrowed.clear()}this.page=
e,this.borrow(e.revealed),t.reveal!==void 0&&this.borrowed.clear(),this.cursor=e.target??this.cursor,this.seeking||=e.target!==
null,this.unfold()}borrow(e){for(let t of e)this.open.has(t)||this.borrowed.add(t),this.open.add(t)}async ask(e,t){try{let i=await this.
kernel.call(e,t);return this.failure="",i}catch(i){return this.failure=i.message,null}}unfold(){let{lists:e,root:t}=this.
page,i=[],s=(l,c)=>{let u=l.flatMap(h=>h.kind==="more"&&this.open.has(h.key)&&e[h.key]||h);u.forEach((h,p)=>{let f=h.opens&&
this.open.has(h.key),d=e[h.key],y=c?c.level+1:0,m={row:h,level:y,parent:c,position:p+1,siblings:u.length,open:f,loading:f&&
!d};i.push(m),f&&d&&s(d,m)})};s([t],null);let o=new Set(i.map(l=>l.row.key)),a=this.lines.findIndex(l=>l.row.key===this.
cursor);if(!o.has(this.cursor)){let l=this.lines[a]??null;for(l?.row.kind==="more"&&o.has(e[this.cursor]?.[0]?.key??"")&&
(l=i[a]??null);l&&!o.has(l.row.key);)l=l.parent;this.cursor=l?.row.key??"0"}this.lines=i;for(let{row:l,loading:c}of i)c&&
!this.requested.has(l)&&this.fetchChildren(l);this.changed()}changed(){for(let e of this.listeners)e()}};var x=24,J=28,Z=12,O=class{constructor(e){this.store=e;this.element.addEventListener("scroll",()=>this.draw()),this.element.
addEventListener("keydown",t=>{let i=Math.floor((this.element.clientHeight-J)/x)-1;t.target===this.element&&X(e,t,i)&&t.
preventDefault()}),this.body.addEventListener("click",t=>this.click(t)),this.resizes.observe(this.element),e.watch(()=>this.
draw())}store;head=r("div","head",[],{role:"row","aria-rowindex":1});body=r("div","body",[],{role:"rowgroup"});element=r(
"div","table",[this.head,this.body],{role:"treegrid",tabindex:0,"aria-label":"Model tree","aria-multiselectable":"true"});id=`\
yax-${Math.random().toString(36).slice(2)}`;ruler=new P;resizes=new ResizeObserver(()=>requestAnimationFrame(()=>this.draw()));drawn=new Map;anchor={
key:"",index:0};clicked=null;laidOut=null;dispose(){this.resizes.disconnect()}click(e){let t=e.target,i=t.closest(".yax-\
row")?.dataset.key,s=this.store.lines.find(({row:a})=>a.key===i);if(!s)return;this.element.focus({preventScroll:!0});let o=e.
detail===2&&!t.closest(".yax-twisty")&&this.clicked;if(o)return this.store.setOpen(o.row,!o.open);this.clicked=s,this.store.
moveTo(s),s.row.opens&&t.closest(".yax-twisty")?this.store.setOpen(s.row,!s.open):K(this.store,s,e.ctrlKey||e.metaKey)}draw(){
let{element:e,store:t}=this;if(e.hidden=t.tab!=="tree",this.body.style.height=`${t.lines.length*x}px`,!e.clientWidth)return;
let i=this.layOut(),s=t.lines.findIndex(c=>c.row.key===t.cursor);this.holdSteady(s),t.seeking&&this.seek(s);let o=Math.max(
0,Math.floor(e.scrollTop/x)-Z),a=t.lines.slice(o,o+Math.ceil(e.clientHeight/x)+2*Z),l=new Set(a.map(c=>c.row));for(let[c,
u]of this.drawn)l.has(c)||(u.remove(),this.drawn.delete(c));a.forEach((c,u)=>{let h=this.drawRow(c,o+u,i);this.body.children[u]!==
h&&this.body.insertBefore(h,this.body.children[u]??null)}),k(e,{"aria-rowcount":t.lines.length+1,"aria-activedescendant":`${this.
id}-${t.cursor}`})}drawRow(e,t,i){let{row:s}=e,o=this.drawn.get(s);if(!o){let a=G(e,i,this.store.page.view.column!==null),
l=`row is-${s.kind}${s.match?" match":""}`;o=r("div",l,a,{role:"row",id:`${this.id}-${s.key}`,"data-key":s.key}),this.drawn.
set(s,o)}return o.style.top=`${t*x}px`,o.classList.toggle("yax-cursor",s.key===this.store.cursor),k(o,{"aria-rowindex":t+
2,"aria-level":e.level+1,"aria-posinset":e.position,"aria-setsize":e.siblings,"aria-selected":this.store.picked.includes(
s.key),"aria-busy":e.loading,...s.opens&&{"aria-expanded":e.open}}),o}holdSteady(e){let{key:t,index:i}=this.anchor,s=i*x-
this.element.scrollTop;t===this.store.cursor&&s>=0&&s<this.element.clientHeight&&e!==i&&(this.element.scrollTop=e*x-s),this.
anchor={key:this.store.cursor,index:e}}seek(e){let{element:t}=this,i=t.clientHeight-J,s=e*x,o=Math.min(s,Math.max(t.scrollTop,
s+x-i)),a=Math.abs(o-t.scrollTop)>2*x;t.scrollTop=a?s-i/2:o,this.store.seeking=!1}layOut(){let{lines:e,page:t}=this.store,
i=this.element.clientWidth;if(this.laidOut?.lines===e&&this.laidOut.room===i)return this.laidOut.layout;let s=V(e,t.view.
column!==null,i,this.ruler,getComputedStyle(this.element)),o=[s.shapes,s.types,s.bars,t.view.column].join();return o!==this.
laidOut?.look&&(this.drawn.clear(),w(this.body,[]),this.drawHead(s)),this.element.style.setProperty("--yax-columns",s.template),
this.element.style.setProperty("--yax-width",`${s.width}px`),this.laidOut={lines:e,room:i,look:o,layout:s},s}drawHead(e){
let t=(s,o)=>r("div",`cell ${s}`,[o],{role:"columnheader"}),i=e.bars?"amount barred":"amount";w(this.head,[t("name","Nam\
e"),e.types&&t("type","Type"),t("in","Input"),t("out","Output"),t(i,"Params"),t(i,"FLOPs"),this.store.page.view.column!==
null&&t("heat",this.columnChooser())])}columnChooser(){let e=this.store.opening.columns.map(i=>new Option(i,i)),t=r("sel\
ect","chooser",e,{"aria-label":"Heat column"});return t.value=this.store.page.view.column??"",t.addEventListener("change",
()=>this.store.look({column:t.value})),t}};function Q(n){let e=n.appendChild(r("span","probe")),t=()=>{let[i=0,s=0,o=0]=(getComputedStyle(e).color.match(/[\d.]+/g)??
[]).map(Number);n.dataset.theme=i+s+o>384?"dark":"light"};e.addEventListener("transitionend",t),e.addEventListener("anim\
ationend",t)}var xe=150,Ee={ready:"",busy:"Waiting for the kernel, which is busy. What is loaded still unfolds.",gone:"The kernel is \
gone. Run the cell again to search and to load more."};function ee(n){let e=Le(n),t=r("span","count",[],{role:"status"}),
i=[g("Previous match (Shift+Enter)",[v("up")],()=>n.step(-1)),g("Next match (Enter)",[v("down")],()=>n.step(1))],s=g("Hi\
de all but the matches and what holds them",["Matches only"],()=>n.look({only:!n.view.only},{match:n.match,spread:!0})),
o=g("Show primitives, control flow and helper methods",["Primitives"],()=>n.togglePrimitives()),a=g("The tree of calls",
["Tree"],()=>n.showTab("tree")),l=g("The dataflow inside the selected row",["Graph"],()=>n.showTab("graph")),c=r("div","\
answer",[],{"aria-live":"polite"}),u=r("div","top",[r("div","toolbar",[r("div","search",[v("search"),e,t,...i]),r("div",
"switches",[s,o,r("div","tabs",[a,l])])]),c]),h;return n.watch(()=>{h!==n.view.query&&(e.value=h=n.view.query);let{found:p}=n.
page,f=n.failure||p.error,d=p.count?`${(n.match+1).toLocaleString("en")} of ${p.count.toLocaleString("en")}`:"No match";
t.textContent=p.count===null?"":d;for(let y of i)y.hidden=!p.count;s.disabled=!p.count&&!n.view.only,k(e,{"aria-invalid":!!p.
error}),k(s,{"aria-pressed":n.view.only}),k(o,{"aria-pressed":n.view.primitives}),k(a,{"aria-pressed":n.tab==="tree"}),k(
l,{"aria-pressed":n.tab==="graph"}),c.textContent=f||p.note,c.classList.toggle("yax-error",!!f)}),{element:u,input:e}}function te(n){
let e=r("span","summary"),t=r("span","health",[],{role:"status"});return n.watch(()=>{w(e,[[n.opening.summary,n.page.heatNote].
filter(Boolean).join(" \xB7 ")]),t.textContent=Ee[n.kernel.health],t.dataset.health=n.kernel.health}),r("div","footer",[
e,t])}function Le(n){let e=r("input","query",[],{type:"text",placeholder:"Search by name, or by XPath: //Dense[@features\
 > 64]","aria-label":"Query",spellcheck:"false",autocomplete:"off",autocapitalize:"off"}),t;return e.addEventListener("i\
nput",()=>{window.clearTimeout(t),t=window.setTimeout(()=>n.search(e.value),xe)}),e.addEventListener("keydown",i=>{i.isComposing||
!["Enter","Escape"].includes(i.key)||(i.preventDefault(),i.key==="Escape"&&(e.value=""),e.value!==n.view.query?n.search(
e.value):i.key==="Enter"&&n.step(i.shiftKey?-1:1))}),e}function Me({model:n,el:e}){let t=new R(n),i=ee(t),s=()=>(t.tab==="tree"?l.element:a.canvas).focus({preventScroll:!0}),o=W(
t,s),a=U(t),l=new O(t),c=r("div","main",[l.element,a.element,o]),u=r("div","widget",[i.element,c,te(t)],{tabindex:-1});Q(
u),u.addEventListener("keydown",p=>{p.key==="Escape"&&p.target!==i.input&&t.pick([]),p.key===(p.target===i.input?"ArrowD\
own":"/")&&(p.preventDefault(),p.target===i.input?s():i.input.select())});let h=Y(u,i.input);return e.append(u),()=>{h(),
l.dispose(),t.kernel.dispose(),u.remove()}}var ut={render:Me};export{ut as default};
