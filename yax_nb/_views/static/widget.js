var oe=[{shapes:2,inputs:!0,typeLimit:260,bars:!0},{shapes:1,inputs:!0,typeLimit:260,bars:!0},{shapes:1,inputs:!0,typeLimit:260,
bars:!1},{shapes:1,inputs:!0,typeLimit:90,bars:!1},{shapes:1,inputs:!0,typeLimit:0,bars:!1},{shapes:1,inputs:!1,typeLimit:0,
bars:!1}],$=class{context=document.createElement("canvas").getContext("2d");known=new Map;width(e,t){let i=`${t}|${e}`,s=this.
known.get(i);return s===void 0&&(this.context.font=t,s=Math.ceil(this.context.measureText(e).width),this.known.set(i,s)),
s}};function j(n,e,t,i,s){let o=s.fontFamily,a=`11.5px ${s.getPropertyValue("--yax-mono")}`,l=(p,u)=>n.reduce((f,g)=>Math.
max(f,u(g)),p),c=l(90,({row:p,level:u})=>{let f=p.badges.reduce((g,[,m])=>g+i.width(m,`600 10.5px ${o}`)+16,0);return 28+
u*14+i.width(p.name,`600 12.5px ${o}`)+f+(p.hits?32:0)}),h=l(40,({row:p})=>14+i.width(p.type,`12.5px ${o}`)),d=oe.map(p=>{
let u=k=>i.width(re(k,p.shapes),a),f=p.bars?88:46,g=p.bars?1:.1,m=[[l(50,({row:k})=>u(k.outs))+20,.3],[f,g],[f,g]];p.inputs&&
m.unshift([l(40,({row:k})=>u(k.ins)),.1]),p.typeLimit&&m.unshift([Math.min(h,p.typeLimit),h>p.typeLimit?20:.5]),e&&m.push(
[72,g/2]);let L=[[Math.min(c,420,Math.max(t*.6,150))-8,1],...m],E=L.reduce((k,[C])=>k+C+14,0),M=Math.max(0,t-E)/L.reduce(
(k,[,C])=>k+C,0),se=L.map(([k,C])=>`${k+14+Math.floor(C*M)}px`).join(" ");return{...p,types:p.typeLimit>0,template:se,width:E}});
return d.find(p=>p.width<=t)??d.at(-1)}function re([n,e],t){let i=n.slice(0,t).map(([s,o])=>`${s}[${o}]`);return[...i,...e>
i.length?[`+${e-i.length}`]:[]].join(" ")}function r(n,e,t=[],i={}){let s=document.createElement(n);return e&&(s.className=e.replace(/\S+/g,"yax-$&")),w(s,t),x(s,
i),s}function w(n,e){n.replaceChildren(...e.filter(t=>t!==null&&t!==!1))}function x(n,e){for(let[t,i]of Object.entries(e))
n.setAttribute(t,String(i))}function y(n,e,t){let i=r("button","button",e,{type:"button",title:n});return i.textContent||
i.setAttribute("aria-label",n),i.addEventListener("click",t),i}var ae={right:"M6 4l4 4-4 4",up:"M4 10l4-4 4 4",down:"M4 \
6l4 4 4-4",close:"M4 4l8 8M12 4l-8 8",search:"M10.5 10.5L14 14M11.5 7a4.5 4.5 0 1 1-9 0a4.5 4.5 0 0 1 9 0",copy:"M6 6h7v\
7H6zM3.5 10H3V3h7v.5",plus:"M8 3.5v9M3.5 8h9",minus:"M3.5 8h9",fit:"M3 6V3h3M10 3h3v3M13 10v3h-3M6 13H3v-3",download:"M8\
 2.5v8M4.5 7.5L8 11l3.5-3.5M3 13.5h10",more:"M3.5 8h.5M7.75 8h.5M12 8h.5"};function v(n){let e="http://www.w3.org/2000/s\
vg",t=document.createElementNS(e,"svg");return x(t,{viewBox:"0 0 16 16",class:"yax-icon","aria-hidden":!0}),t.appendChild(
document.createElementNS(e,"path")).setAttribute("d",ae[n]),t}function K([n,e]){let t=/^(f|bf)/.test(n)?/(32|64)$/.test(n)?"float":"half":"whole";return r("span","shape",[r("span",t,
[n]),`[${e}]`])}function I(n){if(n===null)return null;let e=r("span","swatch");return e.style.setProperty("--yax-hue",String(
n)),e}function G({row:n,level:e},t,i){let s=r("span","guides");return s.style.width=`${e*14}px`,[S("name",[s,r("span","t\
wisty",[n.opens&&v(n.kind==="more"?"more":"right")]),r("span","label",[n.name],{title:n.type?`${n.name}: ${n.type}`:n.name}),
...n.badges.map(([a,l])=>r("span",`badge badge-${a}`,[l])),n.hits>0&&r("span","hits",[n.hits>999?"999+":String(n.hits)],
{title:"Matches inside"})]),...t.types?[S("type",[I(n.hue),r("span","label",[n.type],{title:n.type})])]:[],...t.inputs?[
z("in",n.ins,t.shapes)]:[],z(n.outs[1]?"out to":"out",n.outs,t.shapes),B("params",n.params,t.bars),B("flops",n.flops,t.bars),
...i?[ce(n.heat)]:[]]}function S(n,e){return r("div",`cell ${n}`,e,{role:"gridcell"})}function z(n,[e,t],i){let s=e.slice(
0,i),o=t-s.length,a=`${o} more. Click the row to see all.`;return S(n,[...s.flatMap(l=>[K(l)," "]),o>0&&r("span","rest",
[`+${o}`],{title:a})])}function B(n,[e,t],i){let s=t>0&&r("span","bar"),o=S(`amount ${n} ${i?"beside":"under"}`,[r("span",
"number",[e]),s]);return o.style.setProperty("--yax-share",String(t)),t&&(o.title=`${(100*t).toPrecision(3)}% of the who\
le`),o}function ce(n){if(!n)return S("heat",[]);let[e,t,i]=n,s=S("heat",[r("span",i?"glow":"glow inherited",[e])]);return s.
style.setProperty("--yax-share",String(t)),i||(s.title="The largest value inside"),s}var ue=560;function W(n,e,t){let i=r("div","tensor"),s=r("span","note",[],{role:"status"}),o=0;async function a(c,h,d){let p=++o;
for(let m of l)m.setAttribute("aria-pressed",String(m.textContent===c));s.textContent="Computing\u2026",i.setAttribute("\
aria-busy","true");let u=await n.kernel.call("tensor",{key:e,kind:c,index:h,starts:d}).catch(m=>m);if(p!==o)return;s.textContent=
"",i.setAttribute("aria-busy","false");let f=i.querySelector(":focus");f&&l[t.indexOf(c)]?.focus({preventScroll:!0}),w(i,
u instanceof Error?[r("div","tensor-error",[u.message])]:he(u,(...m)=>a(c,...m))),[...i.querySelectorAll("[aria-label]")].
find(m=>m.ariaLabel===f?.ariaLabel)?.focus({preventScroll:!0})}let l=t.map(c=>y(`Compute and draw: ${c}`,[c],()=>a(c,null,
null)));return r("div","tensors",[r("div","copies",[...l,s]),i])}function he(n,e){let t=r("select","tensor-choice",n.choices.
map(o=>r("option","",[o])),{"aria-label":"Array"});t.selectedIndex=n.index,t.addEventListener("change",()=>e(t.selectedIndex,
null));let i=n.axes.map(({name:o,size:a,start:l,length:c},h)=>{if(c===a)return!1;let d=r("input","tensor-start",[],{type:"\
number",min:0,max:a-c,value:l,"aria-label":`Start of ${o}`});return d.addEventListener("change",()=>e(n.index,n.axes.map(
(p,u)=>u===h?Math.round(d.valueAsNumber)||0:p.start))),r("label","key",[o,d,`${c>1?`to ${l+c-1} `:""}of ${a.toLocaleString(
"en")}`])}),s=n.figures.map(([o,a])=>r("span","",[`${a} `,r("span","figure",[o])]));return[r("div","tensor-controls",[n.
choices.length>1?t:r("span","value",[t.value]),...i]),r("div","tensor-body",[pe(n.page),r("div","tensor-summary",[n.histogram&&
de(n.histogram),r("div","figures",s)])]),!!n.note&&r("div","note",[n.note])]}function pe(n){let e=r("iframe","tensor-pic\
ture",[],{sandbox:"allow-scripts",srcdoc:n,title:"The array",tabindex:-1}),t=({source:i,data:s})=>{e.isConnected?i===e.contentWindow&&
(e.style.height=`${Math.min(ue,Number(s.height)+16)}px`):window.removeEventListener("message",t)};return window.addEventListener(
"message",t),e}function de({low:n,high:e,counts:t}){let i=Math.log1p(Math.max(...t)),s=t.map(o=>{let a=r("span","",[],{title:o.
toLocaleString("en")});return a.style.height=`${100*Math.log1p(o)/i}%`,a});return r("div","",[r("div","histogram",s,{role:"\
img","aria-label":`Histogram from ${n} to ${e}`}),r("div","histogram-axis",[r("span","",[n]),r("span","",["log count"]),
r("span","",[e])])])}function F(n,e){let t=r("div","panel-content"),i=r("div","panel",[t],{role:"region","aria-label":"Details"}),s=null;return n.
watch(()=>{let{details:o}=n;if(i.hidden=!o,i.setAttribute("aria-busy",String(o?.key!==n.picked.at(-1))),o===s)return;s=o,
i.matches(":focus-within")&&e(),w(t,o?me(n,o):[]),t.scrollTop=0;let a=t.querySelector(".yax-marked");a?.parentElement?.scrollTo(
{top:a.offsetTop-100})}),i}function me(n,e){let t=({key:a,label:l})=>y("Go to this node",[l],()=>n.jump([a])),i=[H("Inpu\
ts",A(e.inputs,K)),H("Outputs",A(e.outputs,K)),H("Producers",A(e.producers,t)),H("Consumers",A(e.consumers,t))],s=A(e.weights,
a=>H(a.name,[K(a.shape),...a.notes.map(l=>r("span","badge",[l]))])),o=a=>a.map(([l,c])=>H(l,[r("span","value",[c])]));return[
fe(n,e),T("Values",e.drawable.length?[W(n,e.key,e.drawable)]:[]),T("Measured",e.measured?[ye(e.measured)]:[]),T("Dataflo\
w",i),T("Weights",s),T("Fields",o(e.fields)),T("Source",e.source?ge(e.source):[]),T("Attributes",o(e.attrs))]}function fe(n,e){
let t=r("div","note remark",[],{role:"status"}),i=async()=>{let{text:s,note:o}=await n.kernel.call("starter",{keys:n.picked});
return t.textContent=o,s};return r("div","panel-head",[r("div","title",[I(e.hue),r("span","title-name",[e.name]),r("span",
"title-type",[e.type]),y("Close (Escape)",[v("close")],()=>n.pick([]))]),!!e.note&&r("div","note",[e.note]),r("div","xpa\
th",[e.xpath]),r("div","copies",[_("XPath",`Copy: ${e.xpath}`,()=>e.xpath,t),_("All like it",`Copy: ${e.like}`,()=>e.like,
t),_("%%yax cell","Copy a cell that edits the selection",i,t)]),t,r("div","figures",e.figures.map(([s,o])=>r("span","",[
r("span","figure",[s]),` ${o}`])))])}function _(n,e,t,i){let s=r("span","",[n]),o=y(e,[v("copy"),s],async()=>{i.textContent=
"";let a;try{a=await t()}catch(h){i.textContent=h.message;return}let l=r("textarea","offstage",[a]);o.after(l),l.select();
let c=l.isConnected&&document.execCommand("copy");s.textContent=c?"Copied":"Not allowed",c||i.append(r("div","xpath",[a])),
l.remove(),o.focus(),window.setTimeout(()=>s.textContent=n,1200)});return o}function T(n,e){return e.some(Boolean)?r("di\
v","section",[r("div","section-title",[n]),...e],{role:"group","aria-label":n}):null}function H(n,e){return e.length?r("\
div","pair",[r("span","key",[n]),r("span","values",e)]):null}function A([n,e],t){return[...n.flatMap(i=>t(i)??[]),...e?[
r("span","rest",[`and ${e.toLocaleString("en")} more`])]:[]]}function ye({columns:n,rows:e}){let t=(i,s)=>r("div","line",
s.map(o=>r("span",i,[o])));return r("div","measured",[t("key",n),...A(e,i=>t("value",i))])}function ge({place:n,lines:e,
marked:t}){let i=([o,a])=>o?r("span",`token token-${o}`,[a]):a,s=e.map((o,a)=>r("div",a===t?"marked":"",[...o.map(i),`
`]));return[r("div","note",[n]),r("div","code",s,{tabindex:0})]}var V=16,ve=.85,U=60,we=4,N=class{sheet=r("div","sheet");element=r("div","canvas",[this.sheet],{tabindex:0,role:"img","a\
ria-label":"Dataflow graph"});x=0;y=0;scale=1;constructor(){this.element.addEventListener("pointerdown",e=>this.drag(e)),
this.element.addEventListener("keydown",e=>this.press(e)),this.element.addEventListener("wheel",e=>this.wheel(e),{passive:!1})}show(e){
w(this.sheet,[e]),this.fit(ve)}fit(e=0){let{clientWidth:t,clientHeight:i}=this.element,{offsetWidth:s,offsetHeight:o}=this.
sheet;if(!s)return;let a=Math.min(1.25,(t-2*V)/s);this.scale=Math.min(a,Math.max(e,(i-2*V)/o));let l=Math.max(V,(i-o*this.
scale)/2);this.moveTo((t-s*this.scale)/2,l)}zoom(e,t=this.element.clientWidth/2,i=this.element.clientHeight/2){let s=Math.
min(8,Math.max(.02,this.scale*e))/this.scale;this.scale*=s,this.moveTo(t-(t-this.x)*s,i-(i-this.y)*s)}moveTo(e,t){[this.
x,this.y]=[e,t],this.sheet.style.transform=`translate(${e}px, ${t}px) scale(${this.scale})`}drag(e){if(e.button!==0)return;
let{x:t,y:i}=this,s=new AbortController,o=l=>{let[c,h]=[l.clientX-e.clientX,l.clientY-e.clientY];Math.hypot(c,h)>we&&this.
element.setPointerCapture(e.pointerId),this.element.hasPointerCapture(e.pointerId)&&this.moveTo(t+c,i+h)},a={signal:s.signal};
window.addEventListener("pointermove",o,a),window.addEventListener("pointerup",()=>s.abort(),a),window.addEventListener(
"pointercancel",()=>s.abort(),a)}wheel(e){let t=e.ctrlKey||e.metaKey;if(!t&&!this.element.matches(":focus"))return;if(e.
preventDefault(),!t)return this.moveTo(this.x-e.deltaX,this.y-e.deltaY);let i=this.element.getBoundingClientRect(),s=Math.
max(-50,Math.min(50,e.deltaY));this.zoom(Math.exp(-s/200),e.clientX-i.left,e.clientY-i.top)}press(e){let t=(o,a)=>()=>this.
moveTo(this.x+o*U,this.y+a*U),s={ArrowLeft:t(1,0),ArrowRight:t(-1,0),ArrowUp:t(0,1),ArrowDown:t(0,-1),"+":()=>this.zoom(
1.25),"=":()=>this.zoom(1.25),"-":()=>this.zoom(.8),0:()=>this.fit()}[e.key];!s||e.ctrlKey||e.metaKey||(e.preventDefault(),
s())}};var be=[1,2,3,4,5,6];function X(n){let e=new N,t=null,i="",s="0",o=null,a=r("span","graph-title"),l=r("div","answer erro\
r",[],{role:"alert"}),c=[new Option("Depth: auto",""),...be.map(m=>new Option(`Depth: ${m}`,String(m)))],h=r("select","c\
hooser",c,{"aria-label":"Depth"}),d=y("Draw what holds this",[v("up")],()=>t?.parent&&n.jump([t.parent])),p=y("Download \
as SVG",[v("download"),"SVG"],()=>t&&xe(t)),u=r("div","graph",[r("div","graph-bar",[d,a,h,y("Zoom out (-)",[v("minus")],
()=>e.zoom(.8)),y("Zoom in (+)",[v("plus")],()=>e.zoom(1.25)),y("Fit (0)",[v("fit")],()=>e.fit()),p]),l,e.element]);async function f(m){
let L=i=JSON.stringify(m);u.setAttribute("aria-busy","true");let E=await n.kernel.call("graph",m).catch(M=>M);L===i&&(u.
setAttribute("aria-busy","false"),t=E instanceof Error?null:E,l.textContent=E instanceof Error?E.message:"",a.textContent=
t?.title??"",d.matches(":focus")&&e.element.focus({preventScroll:!0}),d.disabled=!t?.parent,p.disabled=!t,e.show(t&&ke(t.
svg)))}function g(){u.hidden=n.tab!=="graph",u.hidden&&(o=null),s=n.picked.at(-1)??(u.hidden?"0":s);let m={query:n.page.
view.query,key:s,depth:Number(h.value)||null,around:s===o};!u.hidden&&JSON.stringify(m)!==i&&f(m)}return e.element.addEventListener(
"click",async m=>{let L=m.target.closest("a")?.getAttribute("xlink:title"),E=m.target.closest(".yax-glue")!==null,M=L&&await n.
kernel.call("locate",{xpath:L});M&&(o=E?M:null,n.jump([M]))}),h.addEventListener("change",g),n.watch(g),{element:u,canvas:e.
element}}function ke(n){let e=new DOMParser().parseFromString(n,"image/svg+xml").documentElement;for(let t of e.querySelectorAll(
"g[id^=glue_]"))t.classList.add("yax-glue");for(let t of e.querySelectorAll("g[id]"))t.removeAttribute("id");for(let t of e.
querySelectorAll("title"))t.remove();return document.importNode(e,!0)}function xe({svg:n,title:e}){let t=URL.createObjectURL(
new Blob([n],{type:"image/svg+xml"}));r("a","",[],{href:t,download:`${e.replace(/[^\p{L}\p{N}]+/gu,"_")}.svg`}).click(),
window.setTimeout(()=>URL.revokeObjectURL(t),6e4)}function R(n,e,t){let{key:i,kind:s}=e.row;if(s==="more"||s==="range")return n.setOpen(e.row,!e.open);let o=n.picked.filter(
a=>a!==i);n.pick(t?o.length<n.picked.length?o:[...o,i]:[i])}function Y(n,e,t){let{lines:i}=n,s=i.findIndex(c=>c.row.key===
n.cursor),o=i[s];if(!o||e.altKey||e.shiftKey&&e.key==="Enter")return!1;let a=c=>n.moveTo(i[Math.max(0,Math.min(i.length-
1,c))]),l={ArrowDown:()=>a(s+1),ArrowUp:()=>a(s-1),PageDown:()=>a(s+t),PageUp:()=>a(s-t),Home:()=>a(0),End:()=>a(i.length),
ArrowRight:()=>o.open?a(o.loading?s:s+1):n.setOpen(o.row,!0),ArrowLeft:()=>o.open?n.setOpen(o.row,!1):n.moveTo(o.parent),
Enter:()=>R(n,o,!1)," ":()=>R(n,o,e.ctrlKey||e.shiftKey),"*":()=>i.forEach(c=>c.parent===o.parent&&!c.open&&n.setOpen(c.
row,!0))};return l[e.key]?.(),e.key in l}function J(n,e){let t=s=>{let o=(s.ctrlKey||s.metaKey)&&s.key==="s",a=s.shiftKey&&
s.key==="Enter"&&s.target!==e;return!o&&!a},i=s=>{let o=s.target;n.contains(o)&&o.toggleAttribute("data-lm-suppress-shor\
tcuts",t(s))};return n.addEventListener("keydown",s=>t(s)&&s.stopPropagation()),window.addEventListener("keydown",i,!0),
()=>window.removeEventListener("keydown",i,!0)}var O=class{constructor(e,t){this.model=e;this.onHealth=t;e.on("msg:custom",i=>this.receive(i)),e.on("comm_live_update",
()=>this.setHealth("gone")),e.on("comm:close",()=>this.setHealth("gone"))}model;onHealth;health="ready";prefix=Math.random().
toString(36).slice(2);sent=0;waiting=new Map;timer;call(e,t){let i=`${this.prefix}-${this.sent++}`;return new Promise((s,o)=>{
this.waiting.set(i,({result:a,error:l})=>l===void 0?s(a):o(new Error(l))),this.timer??=window.setInterval(()=>this.worry(),
700),this.attempt(()=>this.model.send({id:i,name:e,args:t}))})}share(e,t){this.model.set(e,t),this.attempt(()=>this.model.
save_changes())}dispose(){window.clearInterval(this.timer),this.timer=void 0}attempt(e){try{e()}catch{this.setHealth("go\
ne")}}receive(e){let t=this.waiting.get(e.id);t&&(this.waiting.delete(e.id),this.waiting.size||this.dispose(),this.setHealth(
"ready"),t(e))}worry(){let e=this.model.widget_manager?.kernel,t=this.health==="gone"||e===null||/dead|restarting/.test(
e?.status??"");this.setHealth(t?"gone":"busy")}setHealth(e){e!==this.health&&(this.health=e,this.onHealth())}};var D=class{kernel;opening;view;page;lines=[];picked;details;cursor;seeking=!0;match=0;tab="tree";failure="";answered;open;borrowed=new Set;listeners=[];requested=new Set;fetching=!1;queued=null;constructor(e){
this.kernel=new O(e,()=>this.changed()),this.opening=e.get("_opening"),this.page={...this.opening.page,lists:{...this.opening.
page.lists}},this.view=this.page.view,this.answered=this.view.query,this.open=new Set(this.opening.open),this.borrow(this.
page.revealed),this.details=this.opening.details,this.picked=this.details?[this.details.key]:[],this.cursor=this.page.target??
"0",this.unfold();let t=()=>{this.search(e.get("query"));let i=e.get("_picked");i.join()!==this.picked.join()&&this.jump(
i)};e.on("change:query",()=>this.search(e.get("query"))),e.on("change:_picked",t),t()}watch(e){this.listeners.push(e),e()}search(e){
e!==this.view.query&&(this.match=0,this.look({query:e},{match:0,spread:!0}),this.kernel.share("query",e))}step(e){let t=this.
page.found.count;t&&(this.match=(this.match+e+t)%t,this.look({},{match:this.match}))}look(e,t={}){this.view={...this.view,
...e},this.queued={...this.queued?.spread&&{spread:!0,match:this.match},...t},this.changed(),this.fetching||this.fetchPages()}togglePrimitives(){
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
hottest:i,view:s}=this.page,{primitives:o,only:a,column:l}=s;if(this.answered=e.view.query,e.found.error&&e.view.primitives===
o&&e.view.only===a&&e.view.column===l){this.page.found=e.found;return}if(t.spread){for(let c of this.borrowed)this.open.
delete(c);this.borrowed.clear()}this.page=e,this.borrow(e.revealed),t.reveal!==void 0&&this.borrowed.clear(),this.cursor=
e.target??this.cursor,this.seeking||=e.target!==null,this.unfold(),e.view.column!==l&&this.followColumn(i)}followColumn(e){
let{hottest:t}=this.page,i=this.picked.at(-1);t!==null&&t!==e&&this.picked.join()===e?this.jump([t]):i!==void 0&&this.fetchDetails(
i)}borrow(e){for(let t of e)this.open.has(t)||this.borrowed.add(t),this.open.add(t)}async ask(e,t){try{let i=await this.
kernel.call(e,t);return this.failure="",i}catch(i){return this.failure=i.message,null}}unfold(){let{lists:e,root:t}=this.
page,i=[],s=(l,c)=>{let h=l.flatMap(d=>d.kind==="more"&&this.open.has(d.key)&&e[d.key]||d);h.forEach((d,p)=>{let u=d.opens&&
this.open.has(d.key),f=e[d.key],g=c?c.level+1:0,m={row:d,level:g,parent:c,position:p+1,siblings:h.length,open:u,loading:u&&
!f};i.push(m),u&&f&&s(f,m)})};s([t],null);let o=new Set(i.map(l=>l.row.key)),a=this.lines.findIndex(l=>l.row.key===this.
cursor);if(!o.has(this.cursor)){let l=this.lines[a]??null;for(l?.row.kind==="more"&&o.has(e[this.cursor]?.[0]?.key??"")&&
(l=i[a]??null);l&&!o.has(l.row.key);)l=l.parent;this.cursor=l?.row.key??"0"}this.lines=i;for(let{row:l,loading:c}of i)c&&
!this.requested.has(l)&&this.fetchChildren(l);this.changed()}changed(){for(let e of this.listeners)e()}};var b=24,Z=28,Q=12,Ee=80,q=class{constructor(e){this.store=e;this.element.addEventListener("scroll",()=>this.draw()),this.
element.addEventListener("keydown",t=>{let i=Math.floor((this.element.clientHeight-Z)/b)-1;t.target===this.element&&(this.
slide(t)||Y(e,t,i))&&t.preventDefault()}),this.body.addEventListener("click",t=>this.click(t)),this.resizes.observe(this.
element),e.watch(()=>this.draw())}store;head=r("div","head",[],{role:"row","aria-rowindex":1});body=r("div","body",[],{role:"\
rowgroup"});element=r("div","table",[this.head,this.body],{role:"treegrid",tabindex:0,"aria-label":"Model tree","aria-mu\
ltiselectable":"true"});id=`yax-${Math.random().toString(36).slice(2)}`;ruler=new $;resizes=new ResizeObserver(()=>requestAnimationFrame(
()=>this.draw()));drawn=new Map;anchor={key:"",index:0};clicked=null;laidOut=null;dispose(){this.resizes.disconnect()}slide(e){
let t=e.shiftKey&&{ArrowLeft:-1,ArrowRight:1}[e.key];return t&&(this.element.scrollLeft+=t*Ee),!!t}click(e){let t=e.target,
i=t.closest(".yax-row")?.dataset.key,s=this.store.lines.find(({row:a})=>a.key===i);if(!s)return;this.element.focus({preventScroll:!0});
let o=e.detail===2&&!t.closest(".yax-twisty")&&this.clicked;if(o)return this.store.setOpen(o.row,!o.open);this.clicked=s,
this.store.moveTo(s),s.row.opens&&t.closest(".yax-twisty")?this.store.setOpen(s.row,!s.open):R(this.store,s,e.ctrlKey||e.
metaKey)}draw(){let{element:e,store:t}=this;if(e.hidden=t.tab!=="tree",this.body.style.height=`${t.lines.length*b}px`,!e.
clientWidth)return;let i=this.layOut(),s=t.lines.findIndex(h=>h.row.key===t.cursor);this.holdSteady(s);let{seeking:o}=t;
o&&this.seek(s);let a=Math.max(0,Math.floor(e.scrollTop/b)-Q),l=t.lines.slice(a,a+Math.ceil(e.clientHeight/b)+2*Q),c=new Set(
l.map(h=>h.row));for(let[h,d]of this.drawn)c.has(h)||(d.remove(),this.drawn.delete(h));l.forEach((h,d)=>{let p=this.drawRow(
h,a+d,i);this.body.children[d]!==p&&this.body.insertBefore(p,this.body.children[d]??null)}),x(e,{"aria-rowcount":t.lines.
length+1,"aria-activedescendant":`${this.id}-${t.cursor}`}),o&&e.closest(".yax-widget:focus-within")&&this.body.querySelector(
".yax-cursor > .yax-name")?.scrollIntoView({block:"nearest"})}drawRow(e,t,i){let{row:s}=e,o=this.drawn.get(s);if(!o){let a=G(
e,i,this.store.page.view.column!==null),l=`row is-${s.kind}${s.match?" match":""}`;o=r("div",l,a,{role:"row",id:`${this.
id}-${s.key}`,"data-key":s.key}),this.drawn.set(s,o)}return o.style.top=`${t*b}px`,o.classList.toggle("yax-cursor",s.key===
this.store.cursor),x(o,{"aria-rowindex":t+2,"aria-level":e.level+1,"aria-posinset":e.position,"aria-setsize":e.siblings,
"aria-selected":this.store.picked.includes(s.key),"aria-busy":e.loading,...s.opens&&{"aria-expanded":e.open}}),o}holdSteady(e){
let{key:t,index:i}=this.anchor,s=i*b-this.element.scrollTop;t===this.store.cursor&&s>=0&&s<this.element.clientHeight&&e!==
i&&(this.element.scrollTop=e*b-s),this.anchor={key:this.store.cursor,index:e}}seek(e){let{element:t}=this,s=t.closest(".\
yax-widget")?.querySelector(".yax-top:focus-within")?window.innerHeight-t.getBoundingClientRect().top-2*b:1/0,o=Math.min(
t.clientHeight,Math.max(s,5*b))-Z,a=e*b,l=Math.min(a,Math.max(t.scrollTop,a+b-o)),c=Math.abs(l-t.scrollTop)>2*b;t.scrollTop=
c?a-o/2:l,this.store.seeking=!1}layOut(){let{lines:e,page:t}=this.store,i=this.element.clientWidth;if(this.laidOut?.lines===
e&&this.laidOut.room===i)return this.laidOut.layout;let s=j(e,t.view.column!==null,i,this.ruler,getComputedStyle(this.element)),
o=[s.shapes,s.inputs,s.types,s.bars,t.view.column].join();return o!==this.laidOut?.look&&(this.drawn.clear(),w(this.body,
[]),this.drawHead(s)),this.element.style.setProperty("--yax-columns",s.template),this.element.style.setProperty("--yax-w\
idth",`${s.width}px`),this.laidOut={lines:e,room:i,look:o,layout:s},s}drawHead(e){let t=(o,a)=>r("div",`cell ${o}`,[a],{
role:"columnheader"}),i=e.bars?"amount barred":"amount",s=this.head.matches(":focus-within");w(this.head,[t("name","Name"),
e.types&&t("type","Type"),e.inputs&&t("in","Input"),t("out","Output"),t(i,"Params"),t(i,"FLOPs"),this.store.page.view.column!==
null&&t("heat",this.columnChooser())]),s&&this.head.querySelector("select")?.focus({preventScroll:!0})}columnChooser(){let e=this.
store.opening.columns.map(i=>new Option(i,i)),t=r("select","chooser",e,{"aria-label":"Heat column"});return t.value=this.
store.view.column??"",t.addEventListener("change",()=>this.store.look({column:t.value})),t}};function ee(n){let e=n.appendChild(r("span","probe")),t=()=>{let[i=0,s=0,o=0]=(getComputedStyle(e).color.match(/[\d.]+/g)??
[]).map(Number);n.dataset.theme=i+s+o>384?"dark":"light"};e.addEventListener("transitionend",t),e.addEventListener("anim\
ationend",t)}var Le=150,te={ready:"",busy:"Waiting for the kernel, which is busy. What is loaded still unfolds.",gone:"The kernel is \
gone. Run the cell again to search and to load more."};function ne(n){let e=Me(n),t=r("span","count",[],{role:"status"}),
i=[y("Previous match (Shift+Enter)",[v("up")],()=>n.step(-1)),y("Next match (Enter)",[v("down")],()=>n.step(1))],s=y("Hi\
de all but the matches and what holds them",["Matches only"],()=>n.look({only:!n.view.only},{match:n.match,spread:!0})),
o=y("Show primitives, control flow and helper methods",["Primitives"],()=>n.togglePrimitives()),a=y("The tree of calls",
["Tree"],()=>n.showTab("tree")),l=y("The dataflow inside the selected row",["Graph"],()=>n.showTab("graph")),c=r("div","\
answer",[],{"aria-live":"polite"}),h=r("div","top",[r("div","toolbar",[r("div","search",[v("search"),e,t,...i]),r("div",
"switches",[s,o,r("div","tabs",[a,l])])]),c]),d;return n.watch(()=>{d!==n.view.query&&(e.value=d=n.view.query);let u=n.answered!==
n.view.query&&n.kernel.health!=="ready"?{count:null,note:te[n.kernel.health],error:""}:n.page.found,f=n.failure||u.error,
g=u.count?`${(n.match+1).toLocaleString("en")} of ${u.count.toLocaleString("en")}`:"No match";t.textContent=u.count===null?
"":g;for(let m of i)m.hidden=!u.count;s.disabled=!u.count&&!n.view.only,x(e,{"aria-invalid":!!u.error}),x(s,{"aria-press\
ed":n.view.only}),x(o,{"aria-pressed":n.view.primitives}),x(a,{"aria-pressed":n.tab==="tree"}),x(l,{"aria-pressed":n.tab===
"graph"}),c.textContent=f||u.note,c.classList.toggle("yax-error",!!f)}),{element:h,input:e}}function ie(n){let e=r("span",
"summary"),t=r("span","health",[],{role:"status"});return n.watch(()=>{w(e,[[n.opening.summary,n.page.heatNote].filter(Boolean).
join(" \xB7 ")]),t.textContent=te[n.kernel.health],t.dataset.health=n.kernel.health}),r("div","footer",[e,t])}function Me(n){
let e=r("input","query",[],{type:"text",placeholder:"Search by name, or by XPath: //Dense[@features > 64]","aria-label":"\
Query",spellcheck:"false",autocomplete:"off",autocapitalize:"off"}),t;return e.addEventListener("input",()=>{window.clearTimeout(
t),t=window.setTimeout(()=>n.search(e.value),Le)}),e.addEventListener("keydown",i=>{i.isComposing||!["Enter","Escape"].includes(
i.key)||(i.preventDefault(),i.key==="Escape"&&(e.value=""),e.value!==n.view.query?n.search(e.value):i.key==="Enter"&&n.step(
i.shiftKey?-1:1))}),e}function Te({model:n,el:e}){let t=new D(n),i=ne(t),s=()=>(t.tab==="tree"?l.element:a.canvas).focus({preventScroll:!0}),o=F(
t,s),a=X(t),l=new q(t),c=r("div","main",[l.element,a.element,o]),h=r("div","widget",[i.element,c,ie(t)],{tabindex:-1});ee(
h),h.addEventListener("keydown",u=>{u.key==="Escape"&&u.target!==i.input&&t.pick([]),u.key===(u.target===i.input?"ArrowD\
own":"/")&&(u.preventDefault(),u.target===i.input?s():i.input.select())});let d=J(h,i.input),p=new ResizeObserver(()=>{for(let u of document.
getElementsByClassName(n.get("_stand_in")))u.setAttribute("hidden","")});return p.observe(h),e.append(h),()=>{p.disconnect(),
d(),l.dispose(),t.kernel.dispose(),h.remove()}}var dt={render:Te};export{dt as default};
