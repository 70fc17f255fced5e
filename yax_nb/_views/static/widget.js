var Q=[{shapes:3,types:!0,bars:!0},{shapes:2,types:!0,bars:!0},{shapes:1,types:!0,bars:!0},{shapes:1,types:!0,bars:!1},{
shapes:1,types:!1,bars:!1}],H=class{context=document.createElement("canvas").getContext("2d");known=new Map;width(e,t){let i=`${t}\
|${e}`,o=this.known.get(i);return o===void 0&&(this.context.font=t,o=Math.ceil(this.context.measureText(e).width),this.known.
set(i,o)),o}};function I(n,e,t,i,o){let s=o.fontFamily,a=`11.5px ${o.getPropertyValue("--yax-mono")}`,l=(d,f)=>n.reduce(
(u,v)=>Math.max(u,f(v)),d),c=l(90,({row:d,level:f})=>{let u=d.badges.reduce((v,[,g])=>v+i.width(g,`600 10.5px ${s}`)+16,
0);return 28+f*14+i.width(d.name,`600 12.5px ${s}`)+u+(d.hits?32:0)}),h=l(40,({row:d})=>14+i.width(d.type,`12.5px ${s}`)),
p=Q.map(d=>{let f=w=>i.width(ee(w,d.shapes),a),u=d.bars?88:46,v=[...d.types?[Math.min(h,260)]:[],l(40,({row:w})=>f(w.ins)),
l(50,({row:w})=>f(w.outs))+20,u,u,...e?[d.bars?116:76]:[]].map(w=>w+14),g=Math.min(c,420,Math.max(t*.6,150))+6,K=[`minma\
x(${g}px, 1.5fr)`,...v.map(w=>`minmax(${w}px, ${w/g}fr)`)];return{...d,template:K.join(" "),width:v.reduce((w,Z)=>w+Z,g)}});
return p.find(d=>d.width<=t)??p.at(-1)}function ee([n,e],t){let i=n.slice(0,t).map(([o,s])=>`${o}[${s}]`);return[...i,...e>
i.length?[`+${e-i.length}`]:[]].join(" ")}function r(n,e,t=[],i={}){let o=document.createElement(n);return e&&(o.className=e.replace(/\S+/g,"yax-$&")),k(o,t),b(o,
i),o}function k(n,e){n.replaceChildren(...e.filter(t=>t!==null&&t!==!1))}function b(n,e){for(let[t,i]of Object.entries(e))
n.setAttribute(t,String(i))}function m(n,e,t){let i=r("button","button",e,{type:"button",title:n});return i.textContent||
i.setAttribute("aria-label",n),i.addEventListener("click",t),i}var te={right:"M6 4l4 4-4 4",up:"M4 10l4-4 4 4",down:"M4 \
6l4 4 4-4",close:"M4 4l8 8M12 4l-8 8",search:"M10.5 10.5L14 14M11.5 7a4.5 4.5 0 1 1-9 0a4.5 4.5 0 0 1 9 0",copy:"M6 6h7v\
7H6zM3.5 10H3V3h7v.5",plus:"M8 3.5v9M3.5 8h9",minus:"M3.5 8h9",fit:"M3 6V3h3M10 3h3v3M13 10v3h-3M6 13H3v-3",download:"M8\
 2.5v8M4.5 7.5L8 11l3.5-3.5M3 13.5h10",more:"M3.5 8h.5M7.75 8h.5M12 8h.5"};function y(n){let e="http://www.w3.org/2000/s\
vg",t=document.createElementNS(e,"svg");return b(t,{viewBox:"0 0 16 16",class:"yax-icon","aria-hidden":!0}),t.appendChild(
document.createElementNS(e,"path")).setAttribute("d",te[n]),t}function T([n,e]){let t=/^(f|bf)/.test(n)?/(32|64)$/.test(n)?"float":"half":"whole";return r("span","shape",[r("span",t,
[n]),`[${e}]`])}function O(n){if(n===null)return null;let e=r("span","swatch");return e.style.setProperty("--yax-hue",String(
n)),e}function V({row:n,level:e},t,i){let o=r("span","guides");return o.style.width=`${e*14}px`,[E("name",[o,r("span","t\
wisty",[n.opens&&y(n.kind==="more"?"more":"right")]),r("span","label",[n.name],{title:n.type?`${n.name}: ${n.type}`:n.name}),
...n.badges.map(([a,l])=>r("span",`badge badge-${a}`,[l])),n.hits>0&&r("span","hits",[n.hits>999?"999+":String(n.hits)],
{title:"Matches inside"})]),...t.types?[E("type",[O(n.hue),r("span","label",[n.type])])]:[],q("in",n.ins,t.shapes),q(n.outs[1]?
"out to":"out",n.outs,t.shapes),_("params",n.params,t.bars),_("flops",n.flops,t.bars),...i?[ie(n.heat)]:[]]}function E(n,e){
return r("div",`cell ${n}`,e,{role:"gridcell"})}function q(n,[e,t],i){let o=e.slice(0,i),s=t-o.length,a=`${s} more. Clic\
k the row to see all.`;return E(n,[...o.flatMap(l=>[T(l)," "]),s>0&&r("span","rest",[`+${s}`],{title:a})])}function _(n,[
e,t],i){let o=E(`amount ${n}`,[r("span","number",[e]),i&&r("span",t?"bar":"no-bar")]);return o.style.setProperty("--yax-\
share",String(t)),t&&(o.title=`${(100*t).toPrecision(3)}% of the whole`),o}function ie(n){if(!n)return E("heat",[]);let[
e,t,i]=n,o=E("heat",[r("span",i?"glow":"glow inherited",[e])]);return o.style.setProperty("--yax-share",String(t)),i||(o.
title="The largest value inside"),o}function z(n,e){let t=r("div","panel-content"),i=r("div","panel",[t],{role:"region","aria-label":"Details"}),o=null;return n.
watch(()=>{let{details:s}=n;if(i.hidden=!s,i.setAttribute("aria-busy",String(s?.key!==n.picked.at(-1))),s===o)return;o=s,
i.matches(":focus-within")&&e(),k(t,s?oe(n,s):[]),t.scrollTop=0;let a=t.querySelector(".yax-marked");a?.parentElement?.scrollTo(
{top:a.offsetTop-100})}),i}function oe(n,e){let t=({key:a,label:l})=>m("Go to this node",[l],()=>n.jump([a])),i=[S("Inpu\
ts",L(e.inputs,T)),S("Outputs",L(e.outputs,T)),S("Producers",L(e.producers,t)),S("Consumers",L(e.consumers,t))],o=L(e.weights,
a=>r("div","weight",[r("span","weight-name",[a.name,...a.notes.map(l=>r("span","badge",[l]))]),T(a.shape)])),s=a=>a.map(
([l,c])=>S(l,[r("span","value",[c])]));return[se(n,e),M("Measured",e.measured?[re(e.measured)]:[]),M("Dataflow",i),M("We\
ights",o),M("Fields",s(e.fields)),M("Source",e.source?ae(e.source):[]),M("Attributes",s(e.attrs))]}function se(n,e){return r(
"div","panel-head",[r("div","title",[O(e.hue),r("span","title-name",[e.name]),r("span","title-type",[e.type]),m("Close (\
Escape)",[y("close")],()=>n.pick([]))]),!!e.note&&r("div","note",[e.note]),r("div","xpath",[e.xpath]),r("div","copies",[
D("XPath",e.xpath),D("All like it",e.like),D("%%yax cell",e.cell)]),r("div","figures",e.figures.map(([t,i])=>r("span","",
[r("span","figure",[t]),` ${i}`])))])}function D(n,e){let t=r("span","",[n]),i=m(`Copy: ${e}`,[y("copy"),t],()=>{let o=r(
"textarea","offstage",[e]);i.after(o),o.select(),t.textContent=document.execCommand("copy")?"Copied":"Not allowed",o.remove(),
i.focus(),window.setTimeout(()=>t.textContent=n,1200)});return i}function M(n,e){return e.some(Boolean)?r("div","section",
[r("div","section-title",[n]),...e],{role:"group","aria-label":n}):null}function S(n,e){return e.length?r("div","pair",[
r("span","key",[n]),r("span","values",e)]):null}function L([n,e],t){return[...n.map(t),...e?[r("span","rest",[`and ${e.toLocaleString(
"en")} more`])]:[]]}function re({columns:n,rows:e}){let t=(i,o)=>r("div","line",o.map(s=>r("span",i,[s])));return r("div",
"measured",[t("key",n),...L(e,i=>t("value",i))])}function ae({place:n,lines:e,marked:t}){let i=([s,a])=>s?r("span",`toke\
n token-${s}`,[a]):a,o=e.map((s,a)=>r("div",a===t?"marked":"",[...s.map(i),`
`]));return[r("div","note",[n]),r("div","code",o,{tabindex:0})]}var j=16,G=60,le=4,P=class{sheet=r("div","sheet");element=r("div","canvas",[this.sheet],{tabindex:0,role:"img","aria-lab\
el":"Dataflow graph"});x=0;y=0;scale=1;constructor(){this.element.addEventListener("pointerdown",e=>this.drag(e)),this.element.
addEventListener("keydown",e=>this.press(e)),this.element.addEventListener("wheel",e=>this.wheel(e),{passive:!1})}show(e){
k(this.sheet,[e]),this.fit()}fit(){let{clientWidth:e,clientHeight:t}=this.element,{offsetWidth:i,offsetHeight:o}=this.sheet;
i&&(this.scale=Math.min(1.25,(e-2*j)/i,(t-2*j)/o),this.moveTo((e-i*this.scale)/2,(t-o*this.scale)/2))}zoom(e,t=this.element.
clientWidth/2,i=this.element.clientHeight/2){let o=Math.min(8,Math.max(.02,this.scale*e))/this.scale;this.scale*=o,this.
moveTo(t-(t-this.x)*o,i-(i-this.y)*o)}moveTo(e,t){[this.x,this.y]=[e,t],this.sheet.style.transform=`translate(${e}px, ${t}\
px) scale(${this.scale})`}drag(e){if(e.button!==0)return;let{x:t,y:i}=this,o=new AbortController,s=l=>{let[c,h]=[l.clientX-
e.clientX,l.clientY-e.clientY];Math.hypot(c,h)>le&&this.element.setPointerCapture(e.pointerId),this.element.hasPointerCapture(
e.pointerId)&&this.moveTo(t+c,i+h)},a={signal:o.signal};window.addEventListener("pointermove",s,a),window.addEventListener(
"pointerup",()=>o.abort(),a),window.addEventListener("pointercancel",()=>o.abort(),a)}wheel(e){if(!e.ctrlKey&&!e.metaKey&&
!this.element.matches(":focus"))return;e.preventDefault();let t=this.element.getBoundingClientRect(),i=Math.max(-50,Math.
min(50,e.deltaY));this.zoom(Math.exp(-i/200),e.clientX-t.left,e.clientY-t.top)}press(e){let t=(s,a)=>()=>this.moveTo(this.
x+s*G,this.y+a*G),o={ArrowLeft:t(1,0),ArrowRight:t(-1,0),ArrowUp:t(0,1),ArrowDown:t(0,-1),"+":()=>this.zoom(1.25),"=":()=>this.
zoom(1.25),"-":()=>this.zoom(.8),0:()=>this.fit()}[e.key];!o||e.ctrlKey||e.metaKey||(e.preventDefault(),o())}};var ce=[1,2,3,4,5,6];function B(n){let e=new P,t=null,i="",o=r("span","graph-title"),s=r("div","answer error",[],{role:"\
alert"}),a=[new Option("Depth: auto",""),...ce.map(u=>new Option(`Depth: ${u}`,String(u)))],l=r("select","chooser",a,{"a\
ria-label":"Depth"}),c=m("Draw what holds this",[y("up")],()=>t?.parent&&n.jump([t.parent])),h=m("Download as SVG",[y("d\
ownload"),"SVG"],()=>t&&he(t)),p=r("div","graph",[r("div","graph-bar",[c,o,l,m("Zoom out (-)",[y("minus")],()=>e.zoom(.8)),
m("Zoom in (+)",[y("plus")],()=>e.zoom(1.25)),m("Fit (0)",[y("fit")],()=>e.fit()),h]),s,e.element]);async function d(u){
let v=i=JSON.stringify(u);p.setAttribute("aria-busy","true");let g=await n.kernel.call("graph",u).catch(K=>K);v===i&&(p.
setAttribute("aria-busy","false"),t=g instanceof Error?null:g,s.textContent=g instanceof Error?g.message:"",o.textContent=
t?.title??"",c.matches(":focus")&&e.element.focus({preventScroll:!0}),c.disabled=!t?.parent,h.disabled=!t,e.show(t&&pe(t.
svg)))}function f(){p.hidden=n.tab!=="graph";let u={query:n.page.view.query,key:n.picked.at(-1)??"0",depth:Number(l.value)||
null};!p.hidden&&JSON.stringify(u)!==i&&d(u)}return l.addEventListener("change",f),n.watch(f),{element:p,canvas:e.element}}
function pe(n){let e=new DOMParser().parseFromString(n,"image/svg+xml").documentElement;for(let t of e.querySelectorAll(
"g[id]"))t.removeAttribute("id");return document.importNode(e,!0)}function he({svg:n,title:e}){let t=URL.createObjectURL(
new Blob([n],{type:"image/svg+xml"}));r("a","",[],{href:t,download:`${e.replace(/[^\p{L}\p{N}]+/gu,"_")}.svg`}).click(),
window.setTimeout(()=>URL.revokeObjectURL(t),6e4)}var C=class{constructor(e,t){this.model=e;this.onHealth=t;e.on("msg:custom",i=>this.receive(i)),e.on("comm_live_update",
()=>this.setHealth("gone")),e.on("comm:close",()=>this.setHealth("gone"))}model;onHealth;health="ready";prefix=Math.random().
toString(36).slice(2);sent=0;waiting=new Map;timer;call(e,t){let i=`${this.prefix}-${this.sent++}`;return new Promise((o,s)=>{
this.waiting.set(i,({result:a,error:l})=>l===void 0?o(a):s(new Error(l))),this.timer??=window.setInterval(()=>this.worry(),
700),this.attempt(()=>this.model.send({id:i,name:e,args:t}))})}share(e,t){this.model.set(e,t),this.attempt(()=>this.model.
save_changes())}dispose(){window.clearInterval(this.timer),this.timer=void 0}attempt(e){try{e()}catch{this.setHealth("go\
ne")}}receive(e){let t=this.waiting.get(e.id);t&&(this.waiting.delete(e.id),this.waiting.size||this.dispose(),this.setHealth(
"ready"),t(e))}worry(){let e=this.model.widget_manager?.kernel,t=this.health==="gone"||e===null||/dead|restarting/.test(
e?.status??"");this.setHealth(t?"gone":"busy")}setHealth(e){e!==this.health&&(this.health=e,this.onHealth())}};var N=class{kernel;opening;view;page;lines=[];picked;details;cursor;seeking=!0;match=0;tab="tree";failure="";open;borrowed=new Set;listeners=[];fetching=!1;queued=null;constructor(e){
this.kernel=new C(e,()=>this.changed()),this.opening=e.get("_opening"),this.page={...this.opening.page,lists:{...this.opening.
page.lists}},this.view=this.page.view,this.open=new Set(this.opening.open),this.borrow(this.page.revealed),this.details=
this.opening.details,this.picked=this.details?[this.details.key]:[],this.cursor=this.page.target??"0",this.unfold();let t=()=>{
this.search(e.get("query"));let i=e.get("_picked");i.join()!==this.picked.join()&&this.jump(i)};e.on("change:query",()=>this.
search(e.get("query"))),e.on("change:_picked",t),t()}watch(e){this.listeners.push(e),e()}search(e){e!==this.view.query&&
(this.match=0,this.look({query:e},{match:0,spread:!0}),this.kernel.share("query",e))}step(e){let t=this.page.found.count;
t&&(this.match=(this.match+e+t)%t,this.look({},{match:this.match}))}look(e,t={}){this.view={...this.view,...e},this.queued=
{...this.queued?.spread&&{spread:!0,match:this.match},...t},this.changed(),this.fetching||this.fetchPages()}showTab(e){this.
tab=e,this.seeking=!0,this.changed()}moveTo(e){e&&(this.cursor=e.row.key,this.seeking=!0,this.changed())}setOpen(e,t){e.
opens&&(this.borrowed.clear(),t?this.expand(e):this.open.delete(e.key),this.unfold())}pick(e){this.borrowed.clear(),this.
picked=e,this.kernel.share("_picked",e);let t=e.at(-1);t===void 0?this.details=null:t!==this.details?.key&&this.fetchDetails(
t),this.changed()}jump(e){let t=e.at(-1);t!==void 0&&this.look({pinned:e},{reveal:t}),this.pick(e)}expand(e){this.open.add(
e.key);let t=this.page.lists[e.key];if(!t)this.fetchChildren(e);else if(e.kind==="run")for(let i of t)i.kind==="more"&&this.
expand(i)}async fetchChildren(e){let t=this.page,i=await this.ask("children",{view:t.view,key:e.key});i?t===this.page&&Object.
assign(t.lists,i):this.open.delete(e.key),this.open.has(e.key)&&this.expand(e),this.unfold()}async fetchDetails(e){let t=await this.
ask("details",{key:e,column:this.view.column});e===this.picked.at(-1)&&(this.details=t),this.changed()}async fetchPages(){
for(this.fetching=!0;this.queued;){let e=this.queued;this.queued=null;let t=await this.ask("page",{view:this.view,open:[
...this.open],...e});t&&this.adopt(t,e)}this.fetching=!1,this.changed()}adopt(e,t){if(e.found.error){this.page.found=e.found;
return}if(t.spread){for(let i of this.borrowed)this.open.delete(i);this.borrowed.clear()}this.page=e,this.borrow(e.revealed),
t.reveal!==void 0&&this.borrowed.clear(),this.cursor=e.target??this.cursor,this.seeking||=e.target!==null,this.unfold()}borrow(e){
for(let t of e)this.open.has(t)||this.borrowed.add(t),this.open.add(t)}async ask(e,t){try{let i=await this.kernel.call(e,
t);return this.failure="",i}catch(i){return this.failure=i.message,null}}unfold(){let{lists:e,root:t}=this.page,i=[],o=(l,c)=>{
let h=l.flatMap(p=>p.kind==="more"&&this.open.has(p.key)&&e[p.key]||p);h.forEach((p,d)=>{let f=p.opens&&this.open.has(p.
key),u=e[p.key],v=c?c.level+1:0,g={row:p,level:v,parent:c,position:d+1,siblings:h.length,open:f,loading:f&&!u};i.push(g),
f&&u&&o(u,g)})};o([t],null);let s=new Set(i.map(l=>l.row.key)),a=this.lines.findIndex(l=>l.row.key===this.cursor);if(!s.
has(this.cursor)){let l=this.lines[a]??null;for(l?.row.kind==="more"&&s.has(e[this.cursor]?.[0]?.key??"")&&(l=i[a]??null);l&&
!s.has(l.row.key);)l=l.parent;this.cursor=l?.row.key??"0"}this.lines=i,this.changed()}changed(){for(let e of this.listeners)
e()}};function R(n,e,t){let{key:i,kind:o}=e.row;if(o==="more"||o==="range")return n.setOpen(e.row,!e.open);let s=n.picked.filter(
a=>a!==i);n.pick(t?s.length<n.picked.length?s:[...s,i]:[i])}function F(n,e,t){let{lines:i}=n,o=i.findIndex(c=>c.row.key===
n.cursor),s=i[o];if(!s||e.altKey||e.shiftKey&&e.key==="Enter")return!1;let a=c=>n.moveTo(i[Math.max(0,Math.min(i.length-
1,c))]),l={ArrowDown:()=>a(o+1),ArrowUp:()=>a(o-1),PageDown:()=>a(o+t),PageUp:()=>a(o-t),Home:()=>a(0),End:()=>a(i.length),
ArrowRight:()=>s.open?a(s.loading?o:o+1):n.setOpen(s.row,!0),ArrowLeft:()=>s.open?n.setOpen(s.row,!1):n.moveTo(s.parent),
Enter:()=>R(n,s,!1)," ":()=>R(n,s,e.ctrlKey||e.shiftKey),"*":()=>i.forEach(c=>c.parent===s.parent&&!c.open&&n.setOpen(c.
row,!0))};return l[e.key]?.(),e.key in l}var x=24,W=28,U=12,$=class{constructor(e){this.store=e;this.element.addEventListener("scroll",()=>this.draw()),this.element.
addEventListener("keydown",t=>{let i=Math.floor((this.element.clientHeight-W)/x)-1;t.target===this.element&&F(e,t,i)&&t.
preventDefault()}),this.body.addEventListener("click",t=>this.click(t)),this.resizes.observe(this.element),e.watch(()=>this.
draw())}store;head=r("div","head",[],{role:"row","aria-rowindex":1});body=r("div","body",[],{role:"rowgroup"});element=r(
"div","table",[this.head,this.body],{role:"treegrid",tabindex:0,"aria-label":"Model tree","aria-multiselectable":"true"});id=`\
yax-${Math.random().toString(36).slice(2)}`;ruler=new H;resizes=new ResizeObserver(()=>requestAnimationFrame(()=>this.draw()));drawn=new Map;laidOut=null;dispose(){
this.resizes.disconnect()}click(e){let t=e.target,i=t.closest(".yax-row")?.dataset.key,o=this.store.lines.find(({row:s})=>s.
key===i);o&&(this.element.focus({preventScroll:!0}),this.store.moveTo(o),o.row.opens&&t.closest(".yax-twisty")||e.detail===
2?this.store.setOpen(o.row,!o.open):R(this.store,o,e.ctrlKey||e.metaKey))}draw(){let{element:e,store:t}=this;if(e.hidden=
t.tab!=="tree",this.body.style.height=`${t.lines.length*x}px`,!e.clientWidth)return;let i=this.layOut(),o=t.lines.findIndex(
c=>c.row.key===t.cursor);t.seeking&&this.seek(o);let s=Math.max(0,Math.floor(e.scrollTop/x)-U),a=t.lines.slice(s,s+Math.
ceil(e.clientHeight/x)+2*U),l=new Set(a.map(c=>c.row));for(let[c,h]of this.drawn)l.has(c)||(h.remove(),this.drawn.delete(
c));a.forEach((c,h)=>{let p=this.drawRow(c,s+h,i);this.body.children[h]!==p&&this.body.insertBefore(p,this.body.children[h]??
null)}),b(e,{"aria-rowcount":t.lines.length+1,"aria-activedescendant":`${this.id}-${t.cursor}`})}drawRow(e,t,i){let{row:o}=e,
s=this.drawn.get(o);if(!s){let a=V(e,i,this.store.page.view.column!==null),l=`row is-${o.kind}${o.match?" match":""}`;s=
r("div",l,a,{role:"row",id:`${this.id}-${o.key}`,"data-key":o.key}),this.drawn.set(o,s)}return s.style.top=`${t*x}px`,s.
classList.toggle("yax-cursor",o.key===this.store.cursor),b(s,{"aria-rowindex":t+2,"aria-level":e.level+1,"aria-posinset":e.
position,"aria-setsize":e.siblings,"aria-selected":this.store.picked.includes(o.key),"aria-busy":e.loading,...o.opens&&{
"aria-expanded":e.open}}),s}seek(e){let{element:t}=this,i=t.clientHeight-W,o=e*x,s=Math.min(o,Math.max(t.scrollTop,o+x-i)),
a=Math.abs(s-t.scrollTop)>2*x;t.scrollTop=a?o-i/2:s,this.store.seeking=!1}layOut(){let{lines:e,page:t}=this.store,i=this.
element.clientWidth;if(this.laidOut?.lines===e&&this.laidOut.room===i)return this.laidOut.layout;let o=I(e,t.view.column!==
null,i,this.ruler,getComputedStyle(this.element)),s=[o.shapes,o.types,o.bars,t.view.column].join();return s!==this.laidOut?.
look&&(this.drawn.clear(),k(this.body,[]),this.drawHead(o)),this.element.style.setProperty("--yax-columns",o.template),this.
element.style.setProperty("--yax-width",`${o.width}px`),this.laidOut={lines:e,room:i,look:s,layout:o},o}drawHead(e){let t=(o,s)=>r(
"div",`cell ${o}`,[s],{role:"columnheader"}),i=e.bars?"amount barred":"amount";k(this.head,[t("name","Name"),e.types&&t(
"type","Type"),t("in","Input"),t("out","Output"),t(i,"Params"),t(i,"FLOPs"),this.store.page.view.column!==null&&t("heat",
this.columnChooser())])}columnChooser(){let e=this.store.opening.columns.map(i=>new Option(i,i)),t=r("select","chooser",
e,{"aria-label":"Heat column"});return t.value=this.store.page.view.column??"",t.addEventListener("change",()=>this.store.
look({column:t.value})),t}};function Y(n){let e=n.appendChild(r("span","probe")),t=()=>{let[i=0,o=0,s=0]=(getComputedStyle(e).color.match(/[\d.]+/g)??
[]).map(Number);n.dataset.theme=i+o+s>384?"dark":"light"};e.addEventListener("transitionend",t),e.addEventListener("anim\
ationend",t)}var de=150,ue={ready:"",busy:"Waiting for the kernel, which is busy. What is loaded still unfolds.",gone:"The kernel is \
gone. Run the cell again to search and to load more."};function X(n){let e=me(n),t=r("span","count",[],{role:"status"}),
i=[m("Previous match (Shift+Enter)",[y("up")],()=>n.step(-1)),m("Next match (Enter)",[y("down")],()=>n.step(1))],o=m("Hi\
de all but the matches and what holds them",["Matches only"],()=>n.look({only:!n.view.only},{match:n.match,spread:!0})),
s=m("Show primitives, control flow and helper methods",["Primitives"],()=>n.look({primitives:!n.view.primitives,pinned:[]})),
a=m("The tree of calls",["Tree"],()=>n.showTab("tree")),l=m("The dataflow inside the selected row",["Graph"],()=>n.showTab(
"graph")),c=r("div","answer",[],{"aria-live":"polite"}),h=r("div","top",[r("div","toolbar",[r("div","search",[y("search"),
e,t,...i]),r("div","switches",[o,s,r("div","tabs",[a,l])])]),c]),p;return n.watch(()=>{p!==n.view.query&&(e.value=p=n.view.
query);let{found:d}=n.page,f=n.failure||d.error,u=d.count?`${(n.match+1).toLocaleString("en")} of ${d.count.toLocaleString(
"en")}`:"No match";t.textContent=d.count===null?"":u;for(let v of i)v.hidden=!d.count;o.disabled=!d.count&&!n.view.only,
b(e,{"aria-invalid":!!d.error}),b(o,{"aria-pressed":n.view.only}),b(s,{"aria-pressed":n.view.primitives}),b(a,{"aria-pre\
ssed":n.tab==="tree"}),b(l,{"aria-pressed":n.tab==="graph"}),c.textContent=f||d.note,c.classList.toggle("yax-error",!!f)}),
{element:h,input:e}}function J(n){let e=r("span","summary"),t=r("span","health",[],{role:"status"});return n.watch(()=>{
k(e,[[n.opening.summary,n.page.heatNote].filter(Boolean).join(" \xB7 ")]),t.textContent=ue[n.kernel.health],t.dataset.health=
n.kernel.health}),r("div","footer",[e,t])}function me(n){let e=r("input","query",[],{type:"text",placeholder:"Search by \
name, or by XPath: //Dense[@features > 64]","aria-label":"Query",spellcheck:"false",autocomplete:"off",autocapitalize:"o\
ff"}),t;return e.addEventListener("input",()=>{window.clearTimeout(t),t=window.setTimeout(()=>n.search(e.value),de)}),e.
addEventListener("keydown",i=>{i.isComposing||!["Enter","Escape"].includes(i.key)||(i.preventDefault(),i.key==="Escape"&&
(e.value=""),e.value!==n.view.query?n.search(e.value):i.key==="Enter"&&n.step(i.shiftKey?-1:1))}),e}function fe({model:n,el:e}){let t=new N(n),i=X(t),o=new $(t),s=B(t),a=()=>(t.tab==="tree"?o.element:s.canvas).focus({preventScroll:!0}),
l=r("div","main",[o.element,s.element,z(t,a)]),c=r("div","widget",[i.element,l,J(t)]);return Y(c),c.addEventListener("ke\
ydown",h=>{let p=h.target===i.input;h.key==="/"&&!p?i.input.select():h.key==="ArrowDown"&&p?a():h.key==="Escape"&&!p&&t.
pick([]),(h.key==="/"&&!p||h.key==="ArrowDown"&&p)&&h.preventDefault(),ye(h)||h.stopPropagation()}),e.append(c),()=>{o.dispose(),
t.kernel.dispose(),c.remove()}}function ye(n){let e=(n.ctrlKey||n.metaKey)&&n.key==="s";return!n.defaultPrevented&&(e||n.
shiftKey&&n.key==="Enter")}var Qe={render:fe};export{Qe as default};
