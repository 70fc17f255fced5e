var ie=[{shapes:2,typeLimit:260,bars:!0},{shapes:1,typeLimit:260,bars:!0},{shapes:1,typeLimit:260,bars:!1},{shapes:1,typeLimit:90,
bars:!1},{shapes:1,typeLimit:0,bars:!1}],A=class{context=document.createElement("canvas").getContext("2d");known=new Map;width(e,t){
let n=`${t}|${e}`,o=this.known.get(n);return o===void 0&&(this.context.font=t,o=Math.ceil(this.context.measureText(e).width),
this.known.set(n,o)),o}};function j(i,e,t,n,o){let s=o.fontFamily,a=`11.5px ${o.getPropertyValue("--yax-mono")}`,l=(h,m)=>i.
reduce((u,f)=>Math.max(u,m(f)),h),c=l(90,({row:h,level:m})=>{let u=h.badges.reduce((f,[,g])=>f+n.width(g,`600 10.5px ${s}`)+
16,0);return 28+m*14+n.width(h.name,`600 12.5px ${s}`)+u+(h.hits?32:0)}),d=l(40,({row:h})=>14+n.width(h.type,`12.5px ${s}`)),
p=ie.map(h=>{let m=w=>n.width(oe(w,h.shapes),a),u=h.bars?88:46,f=h.bars?1:.1,g=[[l(40,({row:w})=>m(w.ins)),.1],[l(50,({row:w})=>m(
w.outs))+20,.3],[u,f],[u,f]];h.typeLimit&&g.unshift([Math.min(d,h.typeLimit),d>h.typeLimit?20:.5]),e&&g.push([72,f/2]);let S=[
[Math.min(c,420,Math.max(t*.6,150))-8,1],...g],_=S.reduce((w,[H])=>w+H+14,0),te=Math.max(0,t-_)/S.reduce((w,[,H])=>w+H,0),
ne=S.map(([w,H])=>`${w+14+Math.floor(H*te)}px`).join(" ");return{...h,types:h.typeLimit>0,template:ne,width:_}});return p.
find(h=>h.width<=t)??p.at(-1)}function oe([i,e],t){let n=i.slice(0,t).map(([o,s])=>`${o}[${s}]`);return[...n,...e>n.length?
[`+${e-n.length}`]:[]].join(" ")}function r(i,e,t=[],n={}){let o=document.createElement(i);return e&&(o.className=e.replace(/\S+/g,"yax-$&")),k(o,t),b(o,
n),o}function k(i,e){i.replaceChildren(...e.filter(t=>t!==null&&t!==!1))}function b(i,e){for(let[t,n]of Object.entries(e))
i.setAttribute(t,String(n))}function y(i,e,t){let n=r("button","button",e,{type:"button",title:i});return n.textContent||
n.setAttribute("aria-label",i),n.addEventListener("click",t),n}var se={right:"M6 4l4 4-4 4",up:"M4 10l4-4 4 4",down:"M4 \
6l4 4 4-4",close:"M4 4l8 8M12 4l-8 8",search:"M10.5 10.5L14 14M11.5 7a4.5 4.5 0 1 1-9 0a4.5 4.5 0 0 1 9 0",copy:"M6 6h7v\
7H6zM3.5 10H3V3h7v.5",plus:"M8 3.5v9M3.5 8h9",minus:"M3.5 8h9",fit:"M3 6V3h3M10 3h3v3M13 10v3h-3M6 13H3v-3",download:"M8\
 2.5v8M4.5 7.5L8 11l3.5-3.5M3 13.5h10",more:"M3.5 8h.5M7.75 8h.5M12 8h.5"};function v(i){let e="http://www.w3.org/2000/s\
vg",t=document.createElementNS(e,"svg");return b(t,{viewBox:"0 0 16 16",class:"yax-icon","aria-hidden":!0}),t.appendChild(
document.createElementNS(e,"path")).setAttribute("d",se[i]),t}function P([i,e]){let t=/^(f|bf)/.test(i)?/(32|64)$/.test(i)?"float":"half":"whole";return r("span","shape",[r("span",t,
[i]),`[${e}]`])}function D(i){if(i===null)return null;let e=r("span","swatch");return e.style.setProperty("--yax-hue",String(
i)),e}function G({row:i,level:e},t,n){let o=r("span","guides");return o.style.width=`${e*14}px`,[E("name",[o,r("span","t\
wisty",[i.opens&&v(i.kind==="more"?"more":"right")]),r("span","label",[i.name],{title:i.type?`${i.name}: ${i.type}`:i.name}),
...i.badges.map(([a,l])=>r("span",`badge badge-${a}`,[l])),i.hits>0&&r("span","hits",[i.hits>999?"999+":String(i.hits)],
{title:"Matches inside"})]),...t.types?[E("type",[D(i.hue),r("span","label",[i.type],{title:i.type})])]:[],z("in",i.ins,
t.shapes),z(i.outs[1]?"out to":"out",i.outs,t.shapes),V("params",i.params,t.bars),V("flops",i.flops,t.bars),...n?[ae(i.heat)]:
[]]}function E(i,e){return r("div",`cell ${i}`,e,{role:"gridcell"})}function z(i,[e,t],n){let o=e.slice(0,n),s=t-o.length,
a=`${s} more. Click the row to see all.`;return E(i,[...o.flatMap(l=>[P(l)," "]),s>0&&r("span","rest",[`+${s}`],{title:a})])}
function V(i,[e,t],n){let o=t>0&&r("span","bar"),s=E(`amount ${i} ${n?"beside":"under"}`,[r("span","number",[e]),o]);return s.
style.setProperty("--yax-share",String(t)),t&&(s.title=`${(100*t).toPrecision(3)}% of the whole`),s}function ae(i){if(!i)
return E("heat",[]);let[e,t,n]=i,o=E("heat",[r("span",n?"glow":"glow inherited",[e])]);return o.style.setProperty("--yax\
-share",String(t)),n||(o.title="The largest value inside"),o}function B(i,e){let t=r("div","panel-content"),n=r("div","panel",[t],{role:"region","aria-label":"Details"}),o=null;return i.
watch(()=>{let{details:s}=i;if(n.hidden=!s,n.setAttribute("aria-busy",String(s?.key!==i.picked.at(-1))),s===o)return;o=s,
n.matches(":focus-within")&&e(),k(t,s?le(i,s):[]),t.scrollTop=0;let a=t.querySelector(".yax-marked");a?.parentElement?.scrollTo(
{top:a.offsetTop-100})}),n}function le(i,e){let t=({key:a,label:l})=>y("Go to this node",[l],()=>i.jump([a])),n=[M("Inpu\
ts",T(e.inputs,P)),M("Outputs",T(e.outputs,P)),M("Producers",T(e.producers,t)),M("Consumers",T(e.consumers,t))],o=T(e.weights,
a=>M(a.name,[P(a.shape),...a.notes.map(l=>r("span","badge",[l]))])),s=a=>a.map(([l,c])=>M(l,[r("span","value",[c])]));return[
ce(i,e),L("Measured",e.measured?[he(e.measured)]:[]),L("Dataflow",n),L("Weights",o),L("Fields",s(e.fields)),L("Source",e.
source?pe(e.source):[]),L("Attributes",s(e.attrs))]}function ce(i,e){return r("div","panel-head",[r("div","title",[D(e.hue),
r("span","title-name",[e.name]),r("span","title-type",[e.type]),y("Close (Escape)",[v("close")],()=>i.pick([]))]),!!e.note&&
r("div","note",[e.note]),r("div","xpath",[e.xpath]),r("div","copies",[q("XPath",e.xpath),q("All like it",e.like),q("%%ya\
x cell",e.cell)]),r("div","figures",e.figures.map(([t,n])=>r("span","",[r("span","figure",[t]),` ${n}`])))])}function q(i,e){
let t=r("span","",[i]),n=y(`Copy: ${e}`,[v("copy"),t],()=>{let o=r("textarea","offstage",[e]);n.after(o),o.select(),t.textContent=
document.execCommand("copy")?"Copied":"Not allowed",o.remove(),n.focus(),window.setTimeout(()=>t.textContent=i,1200)});return n}
function L(i,e){return e.some(Boolean)?r("div","section",[r("div","section-title",[i]),...e],{role:"group","aria-label":i}):
null}function M(i,e){return e.length?r("div","pair",[r("span","key",[i]),r("span","values",e)]):null}function T([i,e],t){
return[...i.flatMap(n=>t(n)??[]),...e?[r("span","rest",[`and ${e.toLocaleString("en")} more`])]:[]]}function he({columns:i,
rows:e}){let t=(n,o)=>r("div","line",o.map(s=>r("span",n,[s])));return r("div","measured",[t("key",i),...T(e,n=>t("value",
n))])}function pe({place:i,lines:e,marked:t}){let n=([s,a])=>s?r("span",`token token-${s}`,[a]):a,o=e.map((s,a)=>r("div",
a===t?"marked":"",[...s.map(n),`
`]));return[r("div","note",[i]),r("div","code",o,{tabindex:0})]}var I=16,de=.85,W=60,ue=4,C=class{sheet=r("div","sheet");element=r("div","canvas",[this.sheet],{tabindex:0,role:"img","a\
ria-label":"Dataflow graph"});x=0;y=0;scale=1;constructor(){this.element.addEventListener("pointerdown",e=>this.drag(e)),
this.element.addEventListener("keydown",e=>this.press(e)),this.element.addEventListener("wheel",e=>this.wheel(e),{passive:!1})}show(e){
k(this.sheet,[e]),this.fit(de)}fit(e=0){let{clientWidth:t,clientHeight:n}=this.element,{offsetWidth:o,offsetHeight:s}=this.
sheet;if(!o)return;let a=Math.min(1.25,(t-2*I)/o);this.scale=Math.min(a,Math.max(e,(n-2*I)/s));let l=Math.max(I,(n-s*this.
scale)/2);this.moveTo((t-o*this.scale)/2,l)}zoom(e,t=this.element.clientWidth/2,n=this.element.clientHeight/2){let o=Math.
min(8,Math.max(.02,this.scale*e))/this.scale;this.scale*=o,this.moveTo(t-(t-this.x)*o,n-(n-this.y)*o)}moveTo(e,t){[this.
x,this.y]=[e,t],this.sheet.style.transform=`translate(${e}px, ${t}px) scale(${this.scale})`}drag(e){if(e.button!==0)return;
let{x:t,y:n}=this,o=new AbortController,s=l=>{let[c,d]=[l.clientX-e.clientX,l.clientY-e.clientY];Math.hypot(c,d)>ue&&this.
element.setPointerCapture(e.pointerId),this.element.hasPointerCapture(e.pointerId)&&this.moveTo(t+c,n+d)},a={signal:o.signal};
window.addEventListener("pointermove",s,a),window.addEventListener("pointerup",()=>o.abort(),a),window.addEventListener(
"pointercancel",()=>o.abort(),a)}wheel(e){let t=e.ctrlKey||e.metaKey;if(!t&&!this.element.matches(":focus"))return;if(e.
preventDefault(),!t)return this.moveTo(this.x-e.deltaX,this.y-e.deltaY);let n=this.element.getBoundingClientRect(),o=Math.
max(-50,Math.min(50,e.deltaY));this.zoom(Math.exp(-o/200),e.clientX-n.left,e.clientY-n.top)}press(e){let t=(s,a)=>()=>this.
moveTo(this.x+s*W,this.y+a*W),o={ArrowLeft:t(1,0),ArrowRight:t(-1,0),ArrowUp:t(0,1),ArrowDown:t(0,-1),"+":()=>this.zoom(
1.25),"=":()=>this.zoom(1.25),"-":()=>this.zoom(.8),0:()=>this.fit()}[e.key];!o||e.ctrlKey||e.metaKey||(e.preventDefault(),
o())}};var me=[1,2,3,4,5,6];function F(i){let e=new C,t=null,n="",o=r("span","graph-title"),s=r("div","answer error",[],{role:"\
alert"}),a=[new Option("Depth: auto",""),...me.map(u=>new Option(`Depth: ${u}`,String(u)))],l=r("select","chooser",a,{"a\
ria-label":"Depth"}),c=y("Draw what holds this",[v("up")],()=>t?.parent&&i.jump([t.parent])),d=y("Download as SVG",[v("d\
ownload"),"SVG"],()=>t&&fe(t)),p=r("div","graph",[r("div","graph-bar",[c,o,l,y("Zoom out (-)",[v("minus")],()=>e.zoom(.8)),
y("Zoom in (+)",[v("plus")],()=>e.zoom(1.25)),y("Fit (0)",[v("fit")],()=>e.fit()),d]),s,e.element]);async function h(u){
let f=n=JSON.stringify(u);p.setAttribute("aria-busy","true");let g=await i.kernel.call("graph",u).catch(S=>S);f===n&&(p.
setAttribute("aria-busy","false"),t=g instanceof Error?null:g,s.textContent=g instanceof Error?g.message:"",o.textContent=
t?.title??"",c.matches(":focus")&&e.element.focus({preventScroll:!0}),c.disabled=!t?.parent,d.disabled=!t,e.show(t&&ye(t.
svg)))}function m(){p.hidden=i.tab!=="graph";let u={query:i.page.view.query,key:i.picked.at(-1)??"0",depth:Number(l.value)||
null};!p.hidden&&JSON.stringify(u)!==n&&h(u)}return e.element.addEventListener("click",async u=>{let f=u.target.closest(
"a")?.getAttribute("xlink:title"),g=f&&await i.kernel.call("locate",{xpath:f});g&&i.jump([g])}),l.addEventListener("chan\
ge",m),i.watch(m),{element:p,canvas:e.element}}function ye(i){let e=new DOMParser().parseFromString(i,"image/svg+xml").documentElement;
for(let t of e.querySelectorAll("g[id]"))t.removeAttribute("id");for(let t of e.querySelectorAll("title"))t.remove();return document.
importNode(e,!0)}function fe({svg:i,title:e}){let t=URL.createObjectURL(new Blob([i],{type:"image/svg+xml"}));r("a","",[],
{href:t,download:`${e.replace(/[^\p{L}\p{N}]+/gu,"_")}.svg`}).click(),window.setTimeout(()=>URL.revokeObjectURL(t),6e4)}function R(i,e,t){let{key:n,kind:o}=e.row;if(o==="more"||o==="range")return i.setOpen(e.row,!e.open);let s=i.picked.filter(
a=>a!==n);i.pick(t?s.length<i.picked.length?s:[...s,n]:[n])}function U(i,e,t){let{lines:n}=i,o=n.findIndex(c=>c.row.key===
i.cursor),s=n[o];if(!s||e.altKey||e.shiftKey&&e.key==="Enter")return!1;let a=c=>i.moveTo(n[Math.max(0,Math.min(n.length-
1,c))]),l={ArrowDown:()=>a(o+1),ArrowUp:()=>a(o-1),PageDown:()=>a(o+t),PageUp:()=>a(o-t),Home:()=>a(0),End:()=>a(n.length),
ArrowRight:()=>s.open?a(s.loading?o:o+1):i.setOpen(s.row,!0),ArrowLeft:()=>s.open?i.setOpen(s.row,!1):i.moveTo(s.parent),
Enter:()=>R(i,s,!1)," ":()=>R(i,s,e.ctrlKey||e.shiftKey),"*":()=>n.forEach(c=>c.parent===s.parent&&!c.open&&i.setOpen(c.
row,!0))};return l[e.key]?.(),e.key in l}function Y(i,e){let t=o=>{let s=(o.ctrlKey||o.metaKey)&&o.key==="s",a=o.shiftKey&&
o.key==="Enter"&&o.target!==e;return!s&&!a},n=o=>{let s=o.target;i.contains(s)&&s.toggleAttribute("data-lm-suppress-shor\
tcuts",t(o))};return i.addEventListener("keydown",o=>t(o)&&o.stopPropagation()),window.addEventListener("keydown",n,!0),
()=>window.removeEventListener("keydown",n,!0)}var N=class{constructor(e,t){this.model=e;this.onHealth=t;e.on("msg:custom",n=>this.receive(n)),e.on("comm_live_update",
()=>this.setHealth("gone")),e.on("comm:close",()=>this.setHealth("gone"))}model;onHealth;health="ready";prefix=Math.random().
toString(36).slice(2);sent=0;waiting=new Map;timer;call(e,t){let n=`${this.prefix}-${this.sent++}`;return new Promise((o,s)=>{
this.waiting.set(n,({result:a,error:l})=>l===void 0?o(a):s(new Error(l))),this.timer??=window.setInterval(()=>this.worry(),
700),this.attempt(()=>this.model.send({id:n,name:e,args:t}))})}share(e,t){this.model.set(e,t),this.attempt(()=>this.model.
save_changes())}dispose(){window.clearInterval(this.timer),this.timer=void 0}attempt(e){try{e()}catch{this.setHealth("go\
ne")}}receive(e){let t=this.waiting.get(e.id);t&&(this.waiting.delete(e.id),this.waiting.size||this.dispose(),this.setHealth(
"ready"),t(e))}worry(){let e=this.model.widget_manager?.kernel,t=this.health==="gone"||e===null||/dead|restarting/.test(
e?.status??"");this.setHealth(t?"gone":"busy")}setHealth(e){e!==this.health&&(this.health=e,this.onHealth())}};var O=class{kernel;opening;view;page;lines=[];picked;details;cursor;seeking=!0;match=0;tab="tree";failure="";open;borrowed=new Set;listeners=[];requested=new Set;fetching=!1;queued=null;constructor(e){
this.kernel=new N(e,()=>this.changed()),this.opening=e.get("_opening"),this.page={...this.opening.page,lists:{...this.opening.
page.lists}},this.view=this.page.view,this.open=new Set(this.opening.open),this.borrow(this.page.revealed),this.details=
this.opening.details,this.picked=this.details?[this.details.key]:[],this.cursor=this.page.target??"0",this.unfold();let t=()=>{
this.search(e.get("query"));let n=e.get("_picked");n.join()!==this.picked.join()&&this.jump(n)};e.on("change:query",()=>this.
search(e.get("query"))),e.on("change:_picked",t),t()}watch(e){this.listeners.push(e),e()}search(e){e!==this.view.query&&
(this.match=0,this.look({query:e},{match:0,spread:!0}),this.kernel.share("query",e))}step(e){let t=this.page.found.count;
t&&(this.match=(this.match+e+t)%t,this.look({},{match:this.match}))}look(e,t={}){this.view={...this.view,...e},this.queued=
{...this.queued?.spread&&{spread:!0,match:this.match},...t},this.changed(),this.fetching||this.fetchPages()}togglePrimitives(){
let e=this.lines.filter(t=>t.open).map(t=>t.row.key);this.look({primitives:!this.view.primitives,pinned:[]},{keep:e,reveal:this.
cursor})}showTab(e){this.tab=e,this.seeking=!0,this.changed()}moveTo(e){e&&(this.cursor=e.row.key,this.seeking=!0,this.changed())}setOpen(e,t){
e.opens&&(this.borrowed.clear(),t?this.expand(e):this.open.delete(e.key),this.unfold())}pick(e){this.borrowed.clear(),this.
picked=e,this.kernel.share("_picked",e);let t=e.at(-1);t===void 0?this.details=null:t!==this.details?.key&&this.fetchDetails(
t),this.changed()}jump(e){let t=e.at(-1);t!==void 0&&this.look({pinned:e},{reveal:t}),this.pick(e)}expand(e){this.open.add(
e.key);let t=e.kind==="run"?this.page.lists[e.key]:void 0;for(let n of t??[])n.kind==="more"&&this.open.add(n.key)}async fetchChildren(e){
let t=this.page;this.requested.add(e);let n=await this.ask("children",{view:t.view,key:e.key});this.requested.delete(e),
t===this.page&&(t.lists={...n,...t.lists},n?.[e.key]?this.open.has(e.key)&&this.expand(e):this.open.delete(e.key),this.unfold())}async fetchDetails(e){
let t=await this.ask("details",{key:e,column:this.view.column});e===this.picked.at(-1)&&(this.seeking||=!this.details,this.
details=t,this.changed())}async fetchPages(){for(this.fetching=!0;this.queued;){let e=this.queued;this.queued=null;let t=await this.
ask("page",{view:this.view,open:[...this.open],...e});t&&this.adopt(t,e)}this.fetching=!1,this.changed()}adopt(e,t){let{
primitives:n,only:o,column:s}=this.page.view;if(e.found.error&&e.view.primitives===n&&e.view.only===o&&e.view.column===s){
this.page.found=e.found;return}if(t.spread){for(let a of this.borrowed)this.open.delete(a);this.borrowed.clear()}this.page=
e,this.borrow(e.revealed),t.reveal!==void 0&&this.borrowed.clear(),this.cursor=e.target??this.cursor,this.seeking||=e.target!==
null,this.unfold()}borrow(e){for(let t of e)this.open.has(t)||this.borrowed.add(t),this.open.add(t)}async ask(e,t){try{let n=await this.
kernel.call(e,t);return this.failure="",n}catch(n){return this.failure=n.message,null}}unfold(){let{lists:e,root:t}=this.
page,n=[],o=(l,c)=>{let d=l.flatMap(p=>p.kind==="more"&&this.open.has(p.key)&&e[p.key]||p);d.forEach((p,h)=>{let m=p.opens&&
this.open.has(p.key),u=e[p.key],f=c?c.level+1:0,g={row:p,level:f,parent:c,position:h+1,siblings:d.length,open:m,loading:m&&
!u};n.push(g),m&&u&&o(u,g)})};o([t],null);let s=new Set(n.map(l=>l.row.key)),a=this.lines.findIndex(l=>l.row.key===this.
cursor);if(!s.has(this.cursor)){let l=this.lines[a]??null;for(l?.row.kind==="more"&&s.has(e[this.cursor]?.[0]?.key??"")&&
(l=n[a]??null);l&&!s.has(l.row.key);)l=l.parent;this.cursor=l?.row.key??"0"}this.lines=n;for(let{row:l,loading:c}of n)c&&
!this.requested.has(l)&&this.fetchChildren(l);this.changed()}changed(){for(let e of this.listeners)e()}};var x=24,X=28,J=12,$=class{constructor(e){this.store=e;this.element.addEventListener("scroll",()=>this.draw()),this.element.
addEventListener("keydown",t=>{let n=Math.floor((this.element.clientHeight-X)/x)-1;t.target===this.element&&U(e,t,n)&&t.
preventDefault()}),this.body.addEventListener("click",t=>this.click(t)),this.resizes.observe(this.element),e.watch(()=>this.
draw())}store;head=r("div","head",[],{role:"row","aria-rowindex":1});body=r("div","body",[],{role:"rowgroup"});element=r(
"div","table",[this.head,this.body],{role:"treegrid",tabindex:0,"aria-label":"Model tree","aria-multiselectable":"true"});id=`\
yax-${Math.random().toString(36).slice(2)}`;ruler=new A;resizes=new ResizeObserver(()=>requestAnimationFrame(()=>this.draw()));drawn=new Map;anchor={
key:"",index:0};clicked=null;laidOut=null;dispose(){this.resizes.disconnect()}click(e){let t=e.target,n=t.closest(".yax-\
row")?.dataset.key,o=this.store.lines.find(({row:a})=>a.key===n);if(!o)return;this.element.focus({preventScroll:!0});let s=e.
detail===2&&!t.closest(".yax-twisty")&&this.clicked;if(s)return this.store.setOpen(s.row,!s.open);this.clicked=o,this.store.
moveTo(o),o.row.opens&&t.closest(".yax-twisty")?this.store.setOpen(o.row,!o.open):R(this.store,o,e.ctrlKey||e.metaKey)}draw(){
let{element:e,store:t}=this;if(e.hidden=t.tab!=="tree",this.body.style.height=`${t.lines.length*x}px`,!e.clientWidth)return;
let n=this.layOut(),o=t.lines.findIndex(c=>c.row.key===t.cursor);this.holdSteady(o),t.seeking&&this.seek(o);let s=Math.max(
0,Math.floor(e.scrollTop/x)-J),a=t.lines.slice(s,s+Math.ceil(e.clientHeight/x)+2*J),l=new Set(a.map(c=>c.row));for(let[c,
d]of this.drawn)l.has(c)||(d.remove(),this.drawn.delete(c));a.forEach((c,d)=>{let p=this.drawRow(c,s+d,n);this.body.children[d]!==
p&&this.body.insertBefore(p,this.body.children[d]??null)}),b(e,{"aria-rowcount":t.lines.length+1,"aria-activedescendant":`${this.
id}-${t.cursor}`})}drawRow(e,t,n){let{row:o}=e,s=this.drawn.get(o);if(!s){let a=G(e,n,this.store.page.view.column!==null),
l=`row is-${o.kind}${o.match?" match":""}`;s=r("div",l,a,{role:"row",id:`${this.id}-${o.key}`,"data-key":o.key}),this.drawn.
set(o,s)}return s.style.top=`${t*x}px`,s.classList.toggle("yax-cursor",o.key===this.store.cursor),b(s,{"aria-rowindex":t+
2,"aria-level":e.level+1,"aria-posinset":e.position,"aria-setsize":e.siblings,"aria-selected":this.store.picked.includes(
o.key),"aria-busy":e.loading,...o.opens&&{"aria-expanded":e.open}}),s}holdSteady(e){let{key:t,index:n}=this.anchor,o=n*x-
this.element.scrollTop;t===this.store.cursor&&o>=0&&o<this.element.clientHeight&&e!==n&&(this.element.scrollTop=e*x-o),this.
anchor={key:this.store.cursor,index:e}}seek(e){let{element:t}=this,n=t.clientHeight-X,o=e*x,s=Math.min(o,Math.max(t.scrollTop,
o+x-n)),a=Math.abs(s-t.scrollTop)>2*x;t.scrollTop=a?o-n/2:s,this.store.seeking=!1}layOut(){let{lines:e,page:t}=this.store,
n=this.element.clientWidth;if(this.laidOut?.lines===e&&this.laidOut.room===n)return this.laidOut.layout;let o=j(e,t.view.
column!==null,n,this.ruler,getComputedStyle(this.element)),s=[o.shapes,o.types,o.bars,t.view.column].join();return s!==this.
laidOut?.look&&(this.drawn.clear(),k(this.body,[]),this.drawHead(o)),this.element.style.setProperty("--yax-columns",o.template),
this.element.style.setProperty("--yax-width",`${o.width}px`),this.laidOut={lines:e,room:n,look:s,layout:o},o}drawHead(e){
let t=(o,s)=>r("div",`cell ${o}`,[s],{role:"columnheader"}),n=e.bars?"amount barred":"amount";k(this.head,[t("name","Nam\
e"),e.types&&t("type","Type"),t("in","Input"),t("out","Output"),t(n,"Params"),t(n,"FLOPs"),this.store.page.view.column!==
null&&t("heat",this.columnChooser())])}columnChooser(){let e=this.store.opening.columns.map(n=>new Option(n,n)),t=r("sel\
ect","chooser",e,{"aria-label":"Heat column"});return t.value=this.store.page.view.column??"",t.addEventListener("change",
()=>this.store.look({column:t.value})),t}};function Z(i){let e=i.appendChild(r("span","probe")),t=()=>{let[n=0,o=0,s=0]=(getComputedStyle(e).color.match(/[\d.]+/g)??
[]).map(Number);i.dataset.theme=n+o+s>384?"dark":"light"};e.addEventListener("transitionend",t),e.addEventListener("anim\
ationend",t)}var ge=150,ve={ready:"",busy:"Waiting for the kernel, which is busy. What is loaded still unfolds.",gone:"The kernel is \
gone. Run the cell again to search and to load more."};function Q(i){let e=we(i),t=r("span","count",[],{role:"status"}),
n=[y("Previous match (Shift+Enter)",[v("up")],()=>i.step(-1)),y("Next match (Enter)",[v("down")],()=>i.step(1))],o=y("Hi\
de all but the matches and what holds them",["Matches only"],()=>i.look({only:!i.view.only},{match:i.match,spread:!0})),
s=y("Show primitives, control flow and helper methods",["Primitives"],()=>i.togglePrimitives()),a=y("The tree of calls",
["Tree"],()=>i.showTab("tree")),l=y("The dataflow inside the selected row",["Graph"],()=>i.showTab("graph")),c=r("div","\
answer",[],{"aria-live":"polite"}),d=r("div","top",[r("div","toolbar",[r("div","search",[v("search"),e,t,...n]),r("div",
"switches",[o,s,r("div","tabs",[a,l])])]),c]),p;return i.watch(()=>{p!==i.view.query&&(e.value=p=i.view.query);let{found:h}=i.
page,m=i.failure||h.error,u=h.count?`${(i.match+1).toLocaleString("en")} of ${h.count.toLocaleString("en")}`:"No match";
t.textContent=h.count===null?"":u;for(let f of n)f.hidden=!h.count;o.disabled=!h.count&&!i.view.only,b(e,{"aria-invalid":!!h.
error}),b(o,{"aria-pressed":i.view.only}),b(s,{"aria-pressed":i.view.primitives}),b(a,{"aria-pressed":i.tab==="tree"}),b(
l,{"aria-pressed":i.tab==="graph"}),c.textContent=m||h.note,c.classList.toggle("yax-error",!!m)}),{element:d,input:e}}function ee(i){
let e=r("span","summary"),t=r("span","health",[],{role:"status"});return i.watch(()=>{k(e,[[i.opening.summary,i.page.heatNote].
filter(Boolean).join(" \xB7 ")]),t.textContent=ve[i.kernel.health],t.dataset.health=i.kernel.health}),r("div","footer",[
e,t])}function we(i){let e=r("input","query",[],{type:"text",placeholder:"Search by name, or by XPath: //Dense[@features\
 > 64]","aria-label":"Query",spellcheck:"false",autocomplete:"off",autocapitalize:"off"}),t;return e.addEventListener("i\
nput",()=>{window.clearTimeout(t),t=window.setTimeout(()=>i.search(e.value),ge)}),e.addEventListener("keydown",n=>{n.isComposing||
!["Enter","Escape"].includes(n.key)||(n.preventDefault(),n.key==="Escape"&&(e.value=""),e.value!==i.view.query?i.search(
e.value):n.key==="Enter"&&i.step(n.shiftKey?-1:1))}),e}function be({model:i,el:e}){let t=new O(i),n=Q(t),o=()=>(t.tab==="tree"?l.element:a.canvas).focus({preventScroll:!0}),s=B(
t,o),a=F(t),l=new $(t),c=r("div","main",[l.element,a.element,s]),d=r("div","widget",[n.element,c,ee(t)],{tabindex:-1});Z(
d),d.addEventListener("keydown",h=>{h.key==="Escape"&&h.target!==n.input&&t.pick([]),h.key===(h.target===n.input?"ArrowD\
own":"/")&&(h.preventDefault(),h.target===n.input?o():n.input.select())});let p=Y(d,n.input);return e.append(d),()=>{p(),
l.dispose(),t.kernel.dispose(),d.remove()}}var ot={render:be};export{ot as default};
