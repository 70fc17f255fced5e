var le=[{shapes:2,inputs:!0,typeLimit:260,bars:!0},{shapes:1,inputs:!0,typeLimit:260,bars:!0},{shapes:1,inputs:!0,typeLimit:260,
bars:!1},{shapes:1,inputs:!0,typeLimit:90,bars:!1},{shapes:1,inputs:!0,typeLimit:0,bars:!1},{shapes:1,inputs:!1,typeLimit:0,
bars:!1}],U=class{context=document.createElement("canvas").getContext("2d");known=new Map;width(e,t){let i=`${t}|${e}`,s=this.
known.get(i);return s===void 0&&(this.context.font=t,s=Math.ceil(this.context.measureText(e).width),this.known.set(i,s)),
s}};function ce(n,e,t,i,s){let o=s.fontFamily,a=`11.5px ${s.getPropertyValue("--yax-mono")}`,l=(p,m)=>n.reduce((d,f)=>Math.
max(d,m(f)),p),h=l(90,({row:p,level:m})=>{let d=p.badges.reduce((f,[,g])=>f+i.width(g,`600 10.5px ${o}`)+16,0);return 28+
m*14+i.width(p.name,`600 12.5px ${o}`)+d+(p.hits?32:0)}),u=l(40,({row:p})=>14+i.width(p.type,`12.5px ${o}`)),c=le.map(p=>{
let m=T=>i.width($e(T,p.shapes),a),d=p.bars?88:46,f=p.bars?1:.1,g=[[l(50,({row:T})=>m(T.outs))+20,.3],[d,f],[d,f]];p.inputs&&
g.unshift([l(40,({row:T})=>m(T.ins)),.1]),p.typeLimit&&g.unshift([Math.min(u,p.typeLimit),u>p.typeLimit?20:.5]),e!==null&&
g.push([Math.max(72,i.width(e,`600 11.5px ${o}`)+24),f/2]);let b=g.reduce((T,[y])=>T+y+14,14),E=p===le.at(-1)?t-b:t*.6,k=[
[Math.min(h,420,Math.max(E,150))-8,1],...g],w=k.reduce((T,[y])=>T+y+14,0),$=Math.max(0,t-w)/k.reduce((T,[,y])=>T+y,0),te=k.
map(([T,y])=>`${T+14+Math.floor(y*$)}px`).join(" ");return{...p,types:p.typeLimit>0,template:te,width:w}});return c.find(
p=>p.width<=t)??c.at(-1)}function $e([n,e],t){let i=n.slice(0,t).map(([s,o])=>`${s}[${o}]`);return[...i,...e>i.length?[`\
+${e-i.length}`]:[]].join(" ")}function r(n,e,t=[],i={}){let s=document.createElement(n);return e&&(s.className=e.replace(/\S+/g,"yax-$&")),x(s,t),C(s,
i),s}function x(n,e){n.replaceChildren(...e.filter(t=>t!==null&&t!==!1))}function R(n){return n.split(/`([^`\n]+)`/).map(
(e,t)=>t%2?r("code","literal",[e]):e)}function C(n,e){for(let[t,i]of Object.entries(e))n.setAttribute(t,String(i))}function v(n,e,t){
let i=r("button","button",e,{type:"button",title:n});return i.textContent||i.setAttribute("aria-label",n),i.addEventListener(
"click",t),i}var Pe={right:"M6 4l4 4-4 4",up:"M4 10l4-4 4 4",down:"M4 6l4 4 4-4",close:"M4 4l8 8M12 4l-8 8",search:"M10.\
5 10.5L14 14M11.5 7a4.5 4.5 0 1 1-9 0a4.5 4.5 0 0 1 9 0",copy:"M6 6h7v7H6zM3.5 10H3V3h7v.5",plus:"M8 3.5v9M3.5 8h9",minus:"\
M3.5 8h9",fit:"M3 6V3h3M10 3h3v3M13 10v3h-3M6 13H3v-3",expand:"M9.5 3H13v3.5M13 3L9 7M6.5 13H3V9.5M3 13l4-4",download:"M\
8 2.5v8M4.5 7.5L8 11l3.5-3.5M3 13.5h10",more:"M3.5 8h.5M7.75 8h.5M12 8h.5"};function M(n){let e="http://www.w3.org/2000/\
svg",t=document.createElementNS(e,"svg");return C(t,{viewBox:"0 0 16 16",class:"yax-icon","aria-hidden":!0}),t.appendChild(
document.createElementNS(e,"path")).setAttribute("d",Pe[n]),t}function V([n,e]){let t=/^(f|bf)/.test(n)?/(32|64)$/.test(n)?"float":"half":"whole";return r("span","shape",[r("span",t,
[n]),`[${e}]`])}function ie(n){if(n===null)return null;let e=r("span","swatch");return e.style.setProperty("--yax-hue",String(
n)),e}function he({row:n,level:e},t,i){let s=r("span","guides");return s.style.width=`${e*14}px`,[W("name",[s,r("span","\
twisty",[n.opens&&M(n.kind==="more"?"more":"right")]),r("span","label",[n.name],{title:n.type?`${n.name}: ${n.type}`:n.name}),
...n.badges.map(([a,l])=>r("span",`badge badge-${a}`,[l])),n.hits>0&&r("span","hits",[n.hits>999?"999+":String(n.hits)],
{title:"Matches inside"})]),...t.types?[W("type",[ie(n.hue),r("span","label",[n.type],{title:n.type})])]:[],...t.inputs?
[ue("in",n.ins,t.shapes)]:[],ue(n.outs[1]?"out to":"out",n.outs,t.shapes),pe("params",n.params,t.bars),pe("flops",n.flops,
t.bars),...i?[Oe(n.heat)]:[]]}function W(n,e){return r("div",`cell ${n}`,e,{role:"gridcell"})}function ue(n,[e,t],i){let s=e.
slice(0,i),o=t-s.length,a=`${o} more. Click the row to see all.`;return W(n,[...s.flatMap(l=>[V(l)," "]),o>0&&r("span","\
rest",[`+${o}`],{title:a})])}function pe(n,[e,t],i){let s=t>0&&r("span","bar"),o=W(`amount ${n} ${i?"beside":"under"}`,[
r("span","number",[e]),s]);return o.style.setProperty("--yax-share",String(t)),t&&(o.title=`${(100*t).toPrecision(3)}% o\
f the whole`),o}function Oe(n){if(!n)return W("heat",[]);let[e,t,i]=n,s=W("heat",[r("span",i?"glow":"glow inherited",[e])]);
return s.style.setProperty("--yax-share",String(t)),i||(s.title="The largest value inside"),s}var me=[240,80,60],fe=[59,130,246],Ke=[245,169,11,255],Ne=32,De=64,Y=n=>n?Math.ceil((n.stop-n.start)/n.step):1,Ie=n=>Number.
isInteger(n)?String(n):String(Number(n.toPrecision(4)));function ge(n,e){let{axes:t,scale:i}=n,s=y=>t.find(q=>q.role===y),
[o,a,l,h]=["tiles","down","across","colour"].map(s),[u,c,p,m]=[Y(o),Y(a),Y(l),Y(h)],d=new Float64Array(Uint8Array.from(atob(
n.values),y=>y.charCodeAt(0)).buffer),f=t.some(y=>y.step>1),g=u>1?"Click a tile to enlarge it.":f?"Each cell shows its b\
lock's largest value in size. Click to zoom.":"",b=r("div","readout",[g],{role:"status"});function E(y){let q=d.subarray(
y*c*p*m,(y+1)*c*p*m),K=r("canvas","tile-cells",[],{width:p,height:c}),re=new ImageData(p,c);for(let S=0;S<c*p;S++)re.data.
set(qe(q.subarray(S*m,(S+1)*m),i),4*S);K.getContext("2d").putImageData(re,0,0);let ae=S=>{let O=K.getBoundingClientRect(),
P=(L,A)=>Math.max(0,Math.min(A-1,Math.floor(L*A))),[N,_]=[P((S.clientY-O.top)/O.height,c),P((S.clientX-O.left)/O.width,p)],
j=L=>({tiles:y,down:N,across:_,colour:0,one:0})[L.role];return{at:(N*p+_)*m,firsts:t.map(L=>L.start+j(L)*L.step)}};if(K.
addEventListener("mousemove",S=>{let{at:O,firsts:P}=ae(S),N=t.map(({role:L,step:A,stop:D},F)=>{let ne=P[F];return L==="c\
olour"?":":A>1?`${ne}:${Math.min(D,ne+A)}`:String(ne)}),_=t.flatMap(({labels:L,step:A},D)=>L&&A===1?[L[P[D]]]:[]),j=[...q.
subarray(O,O+m)].map(Ie).join(", ");b.textContent=`[${N.join(", ")}] ${f?"reaches":"="} ${j}  ${_.join(" \u2192 ")}`.trim()}),
K.addEventListener("mouseleave",()=>b.textContent=g),K.addEventListener("click",S=>{let{firsts:O}=ae(S),P=new Map;t.forEach(
({role:N,size:_,step:j},L)=>{let[A,D]=[O[L],Math.max(De,4*j)],F=Math.max(0,Math.min(_-D,A-D/2));u>1&&N==="tiles"&&P.set(
L,["one",A,A+1]),u===1&&j>1&&P.set(L,[N,F,F+D])}),P.size&&e(P)}),u===1)return r("div","tile-alone",[de(a,"down"),K,r("sp\
an",""),de(l,"across")]);let Ce=o.name.startsWith("axis")?"":`${o.name} `;return r("div","tile",[K,`${Ce}${o.start+y}`])}
let k=r("div",`tiles${g?" zoomable":""}`,Array.from({length:u},(y,q)=>E(q))),w=y=>y?y.stop-y.start:1,$=Math.max(.5,Math.
min(w(l)/w(a),c>3?4:12/c)),te=Math.max(1,Math.ceil(Math.sqrt(1.6*u/$)));k.style.setProperty("--yax-ratio",String($)),k.style.
setProperty("--yax-across",String(Math.min(u,te))),k.style.setProperty("--yax-widest",`${Math.min(Math.max(32*p,64),300*
$)}px`);let T=u>1?[a&&`${a.name} \u2193`,l&&`${l.name} \u2192`].filter(Boolean).join("  "):"";return r("div","picture",[
k,r("div","picture-foot",[!h&&_e(i),r("span","note",[T])]),b])}function qe(n,[e,t]){return n.every(Number.isFinite)?n.length>
1?[0,1,2].map(i=>255*((n[i]??e)-e)/(t-e)).concat(255):[...n[0]<0?me:fe,255*Math.abs(n[0])/t]:Ke}function de(n,e){if(!n)return r(
"span","");let{name:t,start:i,stop:s,labels:o}=n,a=o!==null&&s-i<=Ne,l=a?o.slice(i,s):[String(i),t,String(s-1)];return r(
"div",`ticks ticks-${e}${a?" labelled":""}`,l.map(h=>r("span","",[h])))}function _e([n,e]){let t=r("span","legend-bar");
t.style.background=`linear-gradient(to right, ${n<0?`rgb(${me}), `:""}transparent, rgb(${fe}))`;let i=s=>String(Number(s.
toPrecision(3)));return r("span","legend",[i(n),t,i(e)],{role:"img","aria-label":"Colour scale"})}var je={across:"across",down:"down",tiles:"tiles",colour:"as RGB",one:"one index"};function ye(n,e,t){let i=r("div","ten\
sor"),s=r("span","note",[],{role:"status"}),o=0;async function a(c,p){let m=++o;for(let w of l)w.setAttribute("aria-pres\
sed",String(w.textContent===c));s.textContent="Computing\u2026",i.setAttribute("aria-busy","true");let d=await n.kernel.
call("tensor",{key:e,kind:c,...p}).catch(w=>w);if(m!==o)return;s.textContent="",i.setAttribute("aria-busy","false");let f=i.
querySelector(":focus");f&&l[t.indexOf(c)]?.focus({preventScroll:!0});let g=(w,$)=>{a(c,{index:w,axes:$})};x(i,d instanceof
Error?[r("div","tensor-error",R(d.message))]:We(d,g)),[...i.querySelectorAll("[aria-label]")].find(w=>w.ariaLabel===f?.ariaLabel)?.
focus({preventScroll:!0});let E=h.closest(".yax-panel-content"),k=E?h.getBoundingClientRect().bottom-E.getBoundingClientRect().
bottom:0;E&&k>0&&(E.scrollTop+=Math.min(k,h.getBoundingClientRect().top-E.getBoundingClientRect().top-4))}let l=t.map(c=>v(
`Compute and draw: ${c}`,[c],()=>a(c,{index:null,axes:null}))),h=r("div","tensors",[r("div","copies",[...l,s]),i]),{swept:u}=n;
return n.swept=null,u?.key===e&&a(u.kind,{index:null,axes:null,at:u.at}),h}function We(n,e){let[t,i]=n.choices,s=t.map(c=>new Option(
c));i&&s.push(Object.assign(new Option(`and ${i.toLocaleString("en")} more: select a module inside`),{disabled:!0}));let o=r(
"select","tensor-choice",s,{"aria-label":"Array"});o.selectedIndex=n.index,o.addEventListener("change",()=>e(o.selectedIndex,
null));let a=n.axes.map(({role:c,start:p,stop:m})=>[c,p,m]),l=c=>e(n.index,a.map((p,m)=>c.get(m)??p)),h=n.figures.map(([
c,p])=>r("span","",[`${p} `,r("span","figure",[c])])),u=n.axes.some(({size:c,start:p,stop:m})=>m-p<c);return[r("div","te\
nsor-controls",[t.length>1?o:r("span","value",[o.value]),u&&v("Go back to the overview",["Overview"],()=>e(n.index,null))]),
ge(n,l),r("div","tensor-body",[r("div","tensor-axes",n.axes.flatMap((c,p)=>c.size>1?ze(n,p,l):[])),r("div","tensor-summa\
ry",[n.histogram&&Be(n.histogram),r("div","figures",h)])]),!!n.note&&r("div","note",R(n.note))]}function ze({axes:n},e,t){
let{name:i,size:s,role:o,start:a,stop:l}=n[e],h=Object.entries(je).filter(([m])=>m!=="colour"||s===3),u=r("select","tens\
or-choice",h.map(([m,d])=>new Option(d,m)),{"aria-label":`Role of ${i}`});u.value=o,u.addEventListener("change",()=>{let m=u.
value,d=new Map([[e,[m,m==="one"?a:0,s]]]),f=m==="one"?-1:n.findIndex(g=>g.role===m);f>=0&&d.set(f,[o==="colour"?"one":o,
0,n[f].size]),t(d)});let c=(m,d,f)=>{let g=r("input","tensor-start",[],{type:"number",min:0,max:s,value:d,"aria-label":`${m}\
 of ${i}`});return g.addEventListener("change",()=>t(new Map([[e,f(Math.round(g.valueAsNumber)||0)]]))),g},p=[c("Start",
a,m=>[o,m,m+l-a]),o!=="one"&&":",o!=="one"&&c("Stop",l,m=>[o,a,m]),` of ${s.toLocaleString("en")}`];return[r("span","key",
[i]),u,r("span","key",p)]}function Be({low:n,high:e,counts:t}){let i=Math.log1p(Math.max(...t)),s=t.map(o=>{let a=r("spa\
n","",[],{title:o.toLocaleString("en")});return a.style.height=`${100*Math.log1p(o)/i}%`,a});return r("div","",[r("div",
"histogram",s,{role:"img","aria-label":`Histogram from ${n} to ${e}`}),r("div","histogram-axis",[r("span","",[n]),r("spa\
n","",["log count"]),r("span","",[e])])])}function we(n,e){let t=r("div","panel-content"),i=r("div","panel",[t],{role:"region","aria-label":"Details"}),s=null;return n.
watch(()=>{let{details:o}=n;if(i.hidden=!o,i.setAttribute("aria-busy",String(o?.key!==n.picked.at(-1))),o===s)return;s=o,
i.matches(":focus-within")&&e(),x(t,o?Ve(n,o):[]),t.scrollTop=0;let a=t.querySelector(".yax-marked");a?.parentElement?.scrollTo(
{top:a.offsetTop-100})}),i}function Ve(n,e){let t=({key:a,label:l})=>v("Go to this node",[l],()=>n.jump([a])),i=[z("Inpu\
ts",B(e.inputs,V)),z("Outputs",B(e.outputs,V)),z("Producers",B(e.producers,t)),z("Consumers",B(e.consumers,t))],s=B(e.weights,
a=>z(a.name,[V(a.shape),...a.notes.map(l=>r("span","badge",[l]))])),o=a=>a.map(([l,h])=>z(l,[r("span","value",[h])]));return[
Ge(n,e),I("Values",e.drawable.length?[ye(n,e.key,e.drawable)]:[]),I("Measured",e.measured?[Fe(e.measured),r("div","note",
[e.measured.note])]:[]),I("Dataflow",i),I("Weights",s),I("Fields",o(e.fields)),I("Source",e.source?Ue(e.source):[]),I("A\
ttributes",o(e.attrs))]}function Ge(n,e){let t=r("div","note remark",[],{role:"status"}),i=async()=>{let{text:s,note:o}=await n.
kernel.call("starter",{keys:n.picked});return x(t,R(o)),s};return r("div","panel-head",[r("div","title",[ie(e.hue),r("sp\
an","title-name",[e.name]),r("span","title-type",[e.type]),v("Close (Escape)",[M("close")],()=>n.pick([]))]),!!e.note&&r(
"div","note",[e.note]),r("div","xpath",[e.xpath]),r("div","copies",[se("XPath",`Copy: ${e.xpath}`,()=>e.xpath,t),se("All\
 like it",`Copy: ${e.like}`,()=>e.like,t),se("%%yax cell","Copy a cell that edits the selection",i,t)]),t,r("div","figur\
es",e.figures.map(([s,o])=>r("span","",[r("span","figure",[s]),` ${o}`])))])}function se(n,e,t,i){let s=r("span","",[n]),
o=v(e,[M("copy"),s],async()=>{i.textContent="";let a;try{a=await t()}catch(u){x(i,R(u.message));return}let l=r("textarea",
"offstage",[a]);o.after(l),l.select();let h=l.isConnected&&document.execCommand("copy");s.textContent=h?"Copied":"Not al\
lowed",h||i.append(r("div","xpath",[a])),l.remove(),o.focus(),window.setTimeout(()=>s.textContent=n,1200)});return o}function I(n,e){
return e.some(Boolean)?r("div","section",[r("div","section-title",[n]),...e],{role:"group","aria-label":n}):null}function z(n,e){
return e.length?r("div","pair",[r("span","key",[n]),r("span","values",e)]):null}function B([n,e],t){return[...n.flatMap(
i=>t(i)??[]),...e?[r("span","rest",[`and ${e.toLocaleString("en")} more`])]:[]]}function Fe({columns:n,rows:e}){let t=(i,s)=>r(
"div","line",s.map(o=>r("span",i,[o])));return r("div","measured",[t("key",n),...B(e,i=>t("value",i))])}function Ue({place:n,
lines:e,marked:t}){let i=([o,a])=>o?r("span",`token token-${o}`,[a]):a,s=e.map((o,a)=>r("div",a===t?"marked":"",[...o.map(
i),`
`]));return[r("div","note",[n]),r("div","code",s,{tabindex:0})]}var oe=16,Ye=.85,ve=60,Xe=4,X=class{sheet=r("div","sheet");element=r("div","canvas",[this.sheet],{tabindex:0,role:"img",
"aria-label":"Dataflow graph"});x=0;y=0;scale=1;constructor(){this.element.addEventListener("pointerdown",e=>this.drag(e)),
this.element.addEventListener("keydown",e=>this.press(e)),this.element.addEventListener("wheel",e=>this.wheel(e),{passive:!1})}show(e){
x(this.sheet,[e]),this.fit(Ye)}fit(e=0){let{clientWidth:t,clientHeight:i}=this.element,{offsetWidth:s,offsetHeight:o}=this.
sheet;if(!s)return;let a=Math.min(1.25,(t-2*oe)/s);this.scale=Math.min(a,Math.max(e,(i-2*oe)/o));let l=Math.max(oe,(i-o*
this.scale)/2);this.moveTo((t-s*this.scale)/2,l)}zoom(e,t=this.element.clientWidth/2,i=this.element.clientHeight/2){let s=Math.
min(8,Math.max(.02,this.scale*e))/this.scale;this.scale*=s,this.moveTo(t-(t-this.x)*s,i-(i-this.y)*s)}moveTo(e,t){[this.
x,this.y]=[e,t],this.sheet.style.transform=`translate(${e}px, ${t}px) scale(${this.scale})`}drag(e){if(e.button!==0)return;
let{x:t,y:i}=this,s=new AbortController,o=l=>{let[h,u]=[l.clientX-e.clientX,l.clientY-e.clientY];Math.hypot(h,u)>Xe&&this.
element.setPointerCapture(e.pointerId),this.element.hasPointerCapture(e.pointerId)&&this.moveTo(t+h,i+u)},a={signal:s.signal};
window.addEventListener("pointermove",o,a),window.addEventListener("pointerup",()=>s.abort(),a),window.addEventListener(
"pointercancel",()=>s.abort(),a)}wheel(e){let t=e.ctrlKey||e.metaKey;if(!t&&!this.element.matches(":focus"))return;if(e.
preventDefault(),!t)return this.moveTo(this.x-e.deltaX,this.y-e.deltaY);let i=this.element.getBoundingClientRect(),s=Math.
max(-50,Math.min(50,e.deltaY));this.zoom(Math.exp(-s/200),e.clientX-i.left,e.clientY-i.top)}press(e){let t=(o,a)=>()=>this.
moveTo(this.x+o*ve,this.y+a*ve),s={ArrowLeft:t(1,0),ArrowRight:t(-1,0),ArrowUp:t(0,1),ArrowDown:t(0,-1),"+":()=>this.zoom(
1.25),"=":()=>this.zoom(1.25),"-":()=>this.zoom(.8),0:()=>this.fit()}[e.key];!s||e.ctrlKey||e.metaKey||(e.preventDefault(),
s())}};var Je=[1,2,3,4,5,6];function be(n){let e=new X,t=null,i="",s="0",o=null,a=r("span","graph-title"),l=r("div","answer err\
or",[],{role:"alert"}),h=[new Option("Depth: auto",""),...Je.map(b=>new Option(`Depth: ${b}`,String(b)))],u=r("select","\
chooser",h,{"aria-label":"Depth"}),c=r("nav","crumbs",[],{"aria-label":"Where you are"}),p=v("Draw what holds this",[M("\
up")],()=>t&&n.jump(t.above.slice(-1).map(({key:b})=>b))),m=v("Download as SVG",[M("download"),"SVG"],()=>t&&Qe(t)),d=r(
"div","graph",[r("div","graph-bar",[p,c,a,u,v("Zoom out (-)",[M("minus")],()=>e.zoom(.8)),v("Zoom in (+)",[M("plus")],()=>e.
zoom(1.25)),v("Fit (0)",[M("fit")],()=>e.fit()),m]),l,e.element]);async function f(b){let E=i=JSON.stringify(b);d.setAttribute(
"aria-busy","true");let k=await n.kernel.call("graph",b).catch(w=>w);E===i&&(d.setAttribute("aria-busy","false"),t=k instanceof
Error?null:k,x(l,R(k instanceof Error?k.message:"")),a.textContent=t?.title??"",(p.matches(":focus")||c.matches(":focus-\
within"))&&e.element.focus({preventScroll:!0}),x(c,t?.above.flatMap(({key:w,label:$})=>[v(`Draw ${$}`,[$],()=>n.jump([w])),
M("right")])??[]),p.disabled=!t?.above.length,m.disabled=!t,e.show(t&&Ze(t.svg)))}function g(){d.hidden=n.tab!=="graph",
d.hidden&&(o=null),s=n.picked.at(-1)??(d.hidden?"0":s);let{query:b,column:E}=n.page.view,k={query:b,column:E,key:s,depth:Number(
u.value)||null,around:s===o};!d.hidden&&JSON.stringify(k)!==i&&f(k)}return e.element.addEventListener("click",async b=>{
let E=b.target.closest("a")?.getAttribute("xlink:title"),k=b.target.closest(".yax-glue")!==null,w=E&&await n.kernel.call(
"locate",{xpath:E});w&&(o=k?w:null,n.jump([w]))}),u.addEventListener("change",g),n.watch(g),{element:d,canvas:e.element}}
function Ze(n){let e=new DOMParser().parseFromString(n,"image/svg+xml").documentElement;for(let t of e.querySelectorAll(
"g[id^=glue_]"))t.classList.add("yax-glue");for(let t of e.querySelectorAll("g[id]"))t.removeAttribute("id");for(let t of e.
querySelectorAll("title"))t.remove();return document.importNode(e,!0)}function Qe({svg:n,file:e}){let t=URL.createObjectURL(
new Blob([n],{type:"image/svg+xml"}));r("a","",[],{href:t,download:`${e.replace(/[^\p{L}\p{N}]+/gu,"_")}.svg`}).click(),
window.setTimeout(()=>URL.revokeObjectURL(t),6e4)}function J(n,e,t){let{key:i,kind:s}=e.row;if(s==="more"||s==="range")return n.setOpen(e.row,!e.open);let o=n.picked.filter(
a=>a!==i);n.pick(t?o.length<n.picked.length?o:[...o,i]:[i])}function ke(n,e,t){let{lines:i}=n,s=i.findIndex(h=>h.row.key===
n.cursor),o=i[s];if(!o||e.altKey||e.shiftKey&&e.key==="Enter")return!1;let a=h=>n.moveTo(i[Math.max(0,Math.min(i.length-
1,h))]),l={ArrowDown:()=>a(s+1),ArrowUp:()=>a(s-1),PageDown:()=>a(s+t),PageUp:()=>a(s-t),Home:()=>a(0),End:()=>a(i.length),
ArrowRight:()=>o.open?a(o.loading?s:s+1):n.setOpen(o.row,!0),ArrowLeft:()=>o.open?n.setOpen(o.row,!1):n.moveTo(o.parent),
Enter:()=>J(n,o,!1)," ":()=>J(n,o,e.ctrlKey||e.shiftKey),"*":()=>i.forEach(h=>h.parent===o.parent&&!h.open&&n.setOpen(h.
row,!0))};return l[e.key]?.(),e.key in l}function xe(n,e){let t=s=>{let o=(s.ctrlKey||s.metaKey)&&s.key==="s",a=s.shiftKey&&
s.key==="Enter"&&s.target!==e;return!o&&!a},i=s=>{let o=s.target;n.contains(o)&&o.toggleAttribute("data-lm-suppress-shor\
tcuts",t(s))};return n.addEventListener("keydown",s=>t(s)&&s.stopPropagation()),window.addEventListener("keydown",i,!0),
()=>window.removeEventListener("keydown",i,!0)}async function et(n){let e=await n.widget_manager.get_model(n.get("_token"));await e._handle_comm_msg({content:{data:{}}}).
catch(()=>{let t=Object.getPrototypeOf(Object.getPrototypeOf(e));e.comm.on_msg(t._handle_comm_msg.bind(e))})}var Z=class{constructor(e,t){
this.model=e;this.onHealth=t;this.listening=et(e).catch(()=>{}),e.on("msg:custom",i=>this.receive(i)),e.on("comm_live_up\
date",()=>this.setHealth("gone")),e.on("comm:close",()=>this.setHealth("gone"))}model;onHealth;health="ready";prefix=Math.
random().toString(36).slice(2);sent=0;waiting=new Map;timer;listening;call(e,t){let i=`${this.prefix}-${this.sent++}`;return new Promise(
(s,o)=>{this.waiting.set(i,({result:a,error:l})=>l===void 0?s(a):o(new Error(l))),this.timer??=window.setInterval(()=>this.
worry(),700),this.listening.then(()=>this.attempt(()=>this.model.send({id:i,name:e,args:t})))})}share(e,t){this.model.set(
e,t),this.attempt(()=>this.model.save_changes())}dispose(){window.clearInterval(this.timer),this.timer=void 0}attempt(e){
try{e()}catch{this.setHealth("gone")}}receive(e){let t=this.waiting.get(e.id);t&&(this.waiting.delete(e.id),this.waiting.
size||this.dispose(),this.setHealth("ready"),t(e))}worry(){let e=this.model.widget_manager?.kernel,t=this.health==="gone"||
e===null||/dead|restarting/.test(e?.status??"");this.setHealth(t?"gone":"busy")}setHealth(e){e!==this.health&&(this.health=
e,this.onHealth())}};var Q=class{kernel;opening;view;page;lines=[];picked;details;cursor;seeking=!0;match=0;tab="tree";failure="";swept=null;answered;open;borrowed=new Set;listeners=[];requested=new Set;fetching=!1;queued=null;constructor(e){
this.kernel=new Z(e,()=>this.changed()),this.opening=e.get("_opening"),this.page={...this.opening.page,lists:{...this.opening.
page.lists}},this.view=this.page.view,this.answered=this.view.query,this.open=new Set(this.opening.open),this.borrow(this.
page.revealed),this.details=this.opening.details,this.picked=this.details?[this.details.key]:[],this.cursor=this.page.target??
"0",this.unfold();let t=()=>{this.search(e.get("query"));let i=e.get("_picked");i.join()!==this.picked.join()&&this.jump(
i)};e.on("change:query",()=>this.search(e.get("query"))),e.on("change:_picked",t),t()}watch(e){this.listeners.push(e),e()}search(e){
e!==this.view.query&&(this.match=0,this.look({query:e},{match:0,spread:!0}),this.kernel.share("query",e))}step(e){let t=this.
page.found.count,i=this.view.query.includes("$");t&&(this.match=(this.match+e+t)%t),(t||i)&&this.look({},{match:this.match,
fresh:i})}async showSwept(e){this.swept=await this.ask("swept",e),this.details=null,this.swept&&this.jump([this.swept.key])}look(e,t={}){
this.view={...this.view,...e},this.queued={...this.queued?.spread&&{spread:!0,match:this.match},...t},this.changed(),this.
fetching||this.fetchPages()}togglePrimitives(){let e=this.lines.filter(t=>t.open).map(t=>t.row.key);this.look({primitives:!this.
view.primitives,pinned:[]},{keep:e,reveal:this.cursor})}showTab(e){this.tab=e,this.seeking=!0,this.changed()}moveTo(e){e&&
(this.cursor=e.row.key,this.seeking=!0,this.changed())}setOpen(e,t){e.opens&&(this.borrowed.clear(),t?this.expand(e):this.
open.delete(e.key),this.unfold())}pick(e){this.borrowed.clear(),this.picked=e,this.kernel.share("_picked",e);let t=e.at(
-1);t===void 0?this.details=null:t!==this.details?.key&&this.fetchDetails(t),this.changed()}jump(e){let t=e.at(-1);t!==void 0&&
this.look({pinned:e},{reveal:t}),this.pick(e)}expand(e){this.open.add(e.key);let t=e.kind==="run"?this.page.lists[e.key]:
void 0;for(let i of t??[])i.kind==="more"&&this.open.add(i.key)}async fetchChildren(e){let t=this.page;this.requested.add(
e);let i=await this.ask("children",{view:t.view,key:e.key});this.requested.delete(e),t===this.page&&(t.lists={...i,...t.
lists},i?.[e.key]?this.open.has(e.key)&&this.expand(e):this.open.delete(e.key),this.unfold())}async fetchDetails(e){let t=await this.
ask("details",{key:e,column:this.view.column});e===this.picked.at(-1)&&(this.seeking||=!this.details,this.details=t,this.
changed())}async fetchPages(){for(this.fetching=!0;this.queued;){let e=this.queued;this.queued=null;let t=await this.ask(
"page",{view:this.view,open:[...this.open],...e});t&&this.adopt(t,e)}this.fetching=!1,this.changed()}adopt(e,t){let{hottest:i,
view:s}=this.page,{primitives:o,only:a,column:l}=s;if(this.answered=e.view.query,e.found.error&&e.view.primitives===o&&e.
view.only===a&&e.view.column===l){this.page.found=e.found;return}if(t.spread){for(let h of this.borrowed)this.open.delete(
h);this.borrowed.clear()}this.page=e,this.match%=e.found.count||1,this.borrow(e.revealed),t.reveal!==void 0&&this.borrowed.
clear(),this.cursor=e.target??this.cursor,this.seeking||=e.target!==null,this.unfold(),e.view.column!==l&&this.followColumn(
i)}followColumn(e){let{hottest:t}=this.page,i=this.picked.at(-1);t!==null&&t!==e&&this.picked.join()===e?this.jump([t]):
i!==void 0&&this.fetchDetails(i)}borrow(e){for(let t of e)this.open.has(t)||this.borrowed.add(t),this.open.add(t)}async ask(e,t){
try{let i=await this.kernel.call(e,t);return this.failure="",i}catch(i){return this.failure=i.message,null}}unfold(){let{
lists:e,root:t}=this.page,i=[],s=(l,h)=>{let u=l.flatMap(c=>c.kind==="more"&&this.open.has(c.key)&&e[c.key]||c);u.forEach(
(c,p)=>{let m=c.opens&&this.open.has(c.key),d=e[c.key],f=h?h.level+1:0,g={row:c,level:f,parent:h,position:p+1,siblings:u.
length,open:m,loading:m&&!d};i.push(g),m&&d&&s(d,g)})};s([t],null);let o=new Set(i.map(l=>l.row.key)),a=this.lines.findIndex(
l=>l.row.key===this.cursor);if(!o.has(this.cursor)){let l=this.lines[a]??null;for(l?.row.kind==="more"&&o.has(e[this.cursor]?.[0]?.
key??"")&&(l=i[a]??null);l&&!o.has(l.row.key);)l=l.parent;this.cursor=l?.row.key??"0"}this.lines=i;for(let{row:l,loading:h}of i)
h&&!this.requested.has(l)&&this.fetchChildren(l);this.changed()}changed(){for(let e of this.listeners)e()}};function Me(n,e){if(!n.opening.sweep)return()=>{};let t=o=>o.target.closest?.(`[data-sweep="${n.opening.sweep}"] td[titl\
e]`),i=new AbortController,s={signal:i.signal};return document.addEventListener("mouseover",o=>t(o)?.style.setProperty("\
cursor","pointer"),s),document.addEventListener("click",async o=>{let a=t(o);if(!a)return;let{xpath:l,iteration:h,leading:u}=JSON.
parse(a.parentElement.dataset.place);await n.showSwept({xpath:l,iteration:h,position:[...u,parseInt(a.title)]}),e.scrollIntoView(
{block:"nearest"})},s),()=>i.abort()}var H=24,Ee=28,Le=12,tt=80,ee=class{constructor(e){this.store=e;this.element.addEventListener("scroll",()=>this.draw()),
this.element.addEventListener("keydown",t=>{let i=Math.floor((this.element.clientHeight-Ee)/H)-1;t.target===this.element&&
(this.slide(t)||ke(e,t,i))&&t.preventDefault()}),this.body.addEventListener("click",t=>this.click(t)),this.resizes.observe(
this.element),e.watch(()=>this.draw())}store;head=r("div","head",[],{role:"row","aria-rowindex":1});body=r("div","body",
[],{role:"rowgroup"});element=r("div","table",[this.head,this.body],{role:"treegrid",tabindex:0,"aria-label":"Model tree",
"aria-multiselectable":"true"});id=`yax-${Math.random().toString(36).slice(2)}`;ruler=new U;resizes=new ResizeObserver(()=>requestAnimationFrame(
()=>this.draw()));drawn=new Map;anchor={key:"",index:0};clicked=null;laidOut=null;dispose(){this.resizes.disconnect()}slide(e){
let t=e.shiftKey&&{ArrowLeft:-1,ArrowRight:1}[e.key];return t&&(this.element.scrollLeft+=t*tt),!!t}click(e){let t=e.target,
i=t.closest(".yax-row")?.dataset.key,s=this.store.lines.find(({row:a})=>a.key===i);if(!s)return;this.element.focus({preventScroll:!0});
let o=e.detail===2&&!t.closest(".yax-twisty")&&this.clicked;if(o)return this.store.setOpen(o.row,!o.open);this.clicked=s,
this.store.moveTo(s),s.row.opens&&t.closest(".yax-twisty")?this.store.setOpen(s.row,!s.open):J(this.store,s,e.ctrlKey||e.
metaKey)}draw(){let{element:e,store:t}=this;if(e.hidden=t.tab!=="tree",this.body.style.height=`${t.lines.length*H}px`,!e.
clientWidth)return;let i=this.layOut(),s=t.lines.findIndex(u=>u.row.key===t.cursor);this.holdSteady(s);let{seeking:o}=t;
o&&this.seek(s);let a=Math.max(0,Math.floor(e.scrollTop/H)-Le),l=t.lines.slice(a,a+Math.ceil(e.clientHeight/H)+2*Le),h=new Set(
l.map(u=>u.row));for(let[u,c]of this.drawn)h.has(u)||(c.remove(),this.drawn.delete(u));l.forEach((u,c)=>{let p=this.drawRow(
u,a+c,i);this.body.children[c]!==p&&this.body.insertBefore(p,this.body.children[c]??null)}),C(e,{"aria-rowcount":t.lines.
length+1,"aria-activedescendant":`${this.id}-${t.cursor}`}),o&&e.closest(".yax-widget:focus-within")&&this.body.querySelector(
".yax-cursor > .yax-name")?.scrollIntoView({block:"nearest"})}drawRow(e,t,i){let{row:s}=e,o=this.drawn.get(s);if(!o){let a=he(
e,i,this.store.page.view.column!==null),l=`row is-${s.kind}${s.match?" match":""}`;o=r("div",l,a,{role:"row",id:`${this.
id}-${s.key}`,"data-key":s.key}),this.drawn.set(s,o)}return o.style.top=`${t*H}px`,o.classList.toggle("yax-cursor",s.key===
this.store.cursor),C(o,{"aria-rowindex":t+2,"aria-level":e.level+1,"aria-posinset":e.position,"aria-setsize":e.siblings,
"aria-selected":this.store.picked.includes(s.key),"aria-busy":e.loading,...s.opens&&{"aria-expanded":e.open}}),o}holdSteady(e){
let{key:t,index:i}=this.anchor,s=i*H-this.element.scrollTop;t===this.store.cursor&&s>=0&&s<this.element.clientHeight&&e!==
i&&(this.element.scrollTop=e*H-s),this.anchor={key:this.store.cursor,index:e}}seek(e){let{element:t}=this,s=t.closest(".\
yax-widget")?.querySelector(".yax-top:focus-within")?window.innerHeight-t.getBoundingClientRect().top-2*H:1/0,o=Math.min(
t.clientHeight,Math.max(s,5*H))-Ee,a=e*H,l=Math.min(a,Math.max(t.scrollTop,a+H-o)),h=Math.abs(l-t.scrollTop)>2*H;t.scrollTop=
h?a-o/2:l,this.store.seeking=!1}layOut(){let{lines:e,page:t}=this.store,i=this.element.clientWidth;if(this.laidOut?.lines===
e&&this.laidOut.room===i)return this.laidOut.layout;let s=ce(e,t.view.column,i,this.ruler,getComputedStyle(this.element)),
o=[s.shapes,s.inputs,s.types,s.bars,t.view.column].join();return o!==this.laidOut?.look&&(this.drawn.clear(),x(this.body,
[]),this.drawHead(s)),this.element.style.setProperty("--yax-columns",s.template),this.element.style.setProperty("--yax-w\
idth",`${s.width}px`),this.laidOut={lines:e,room:i,look:o,layout:s},s}drawHead(e){let t=(o,a)=>r("div",`cell ${o}`,[a],{
role:"columnheader"}),i=e.bars?"amount barred":"amount",s=this.head.matches(":focus-within");x(this.head,[t("name","Name"),
e.types&&t("type","Type"),e.inputs&&t("in","Input"),t("out","Output"),t(i,"Params"),t(i,"FLOPs"),this.store.page.view.column!==
null&&t("heat",this.columnChooser())]),s&&this.head.querySelector("select")?.focus({preventScroll:!0})}columnChooser(){let e=this.
store.opening.columns.map(i=>new Option(i,i)),t=r("select","chooser",e,{"aria-label":"Heat column"});return t.value=this.
store.view.column??"",t.addEventListener("change",()=>this.store.look({column:t.value})),t}};function Te(n){let e=n.appendChild(r("span","probe")),t=()=>{let[i=0,s=0,o=0]=(getComputedStyle(e).color.match(/[\d.]+/g)??
[]).map(Number);n.dataset.theme=i+s+o>384?"dark":"light"};e.addEventListener("transitionend",t),e.addEventListener("anim\
ationend",t)}var nt=150,Se={ready:"",busy:"Waiting for the kernel, which is busy. What is loaded still unfolds. If the kernel is idle\
, run the cell again.",gone:"The kernel is gone. Run the cell again to search and to load more."};function He(n){let e=it(
n),t=r("span","count",[],{role:"status"}),i=[v("Previous match (Shift+Enter)",[M("up")],()=>n.step(-1)),v("Next match (E\
nter)",[M("down")],()=>n.step(1))],s=v("Hide all but the matches and what holds them",["Matches only"],()=>n.look({only:!n.
view.only},{match:n.match,spread:!0})),o=v("Show primitives, control flow and helper methods",["Primitives"],()=>n.togglePrimitives()),
a=v("The tree of calls",["Tree"],()=>n.showTab("tree")),l=v("The dataflow inside the selected row",["Graph"],()=>n.showTab(
"graph")),h=v("Full screen",[M("expand")],()=>document.fullscreenElement?document.exitFullscreen():h.closest(".yax-widge\
t")?.requestFullscreen());h.hidden=!document.fullscreenEnabled;let u=r("div","answer",[],{"aria-live":"polite"}),c=r("di\
v","top",[r("div","toolbar",[r("div","search",[M("search"),e,t,...i]),r("div","switches",[s,o,r("div","tabs",[a,l]),h])]),
u]),p;return n.watch(()=>{p!==n.view.query&&(e.value=p=n.view.query);let d=n.answered!==n.view.query&&n.kernel.health!==
"ready"?{count:null,note:Se[n.kernel.health],error:""}:n.page.found,f=n.failure||d.error,g=d.count?`${(n.match+1).toLocaleString(
"en")} of ${d.count.toLocaleString("en")}`:"No match";t.textContent=d.count===null?"":g;for(let b of i)b.hidden=!d.count;
s.disabled=!d.count&&!n.view.only,C(e,{"aria-invalid":!!d.error}),C(s,{"aria-pressed":n.view.only}),C(o,{"aria-pressed":n.
view.primitives}),C(a,{"aria-pressed":n.tab==="tree"}),C(l,{"aria-pressed":n.tab==="graph"}),x(u,R(f||d.note)),u.classList.
toggle("yax-error",!!f)}),{element:c,input:e}}function Ae(n){let e=r("span","summary"),t=r("span","health",[],{role:"sta\
tus"});return n.watch(()=>{x(e,[[n.opening.summary,n.page.heatNote].filter(Boolean).join(" \xB7 ")]),t.textContent=Se[n.
kernel.health],t.dataset.health=n.kernel.health}),r("div","footer",[e,t])}function it(n){let e=r("input","query",[],{type:"\
text",placeholder:"A name, *_proj, a shape, or XPath: //Dense[@features > 64]","aria-label":"Query",spellcheck:"false",autocomplete:"\
off",autocapitalize:"off"}),t;return e.addEventListener("input",()=>{window.clearTimeout(t),t=window.setTimeout(()=>n.search(
e.value),nt)}),e.addEventListener("keydown",i=>{i.isComposing||!["Enter","Escape"].includes(i.key)||(i.preventDefault(),
i.key==="Escape"&&(e.value=""),e.value!==n.view.query?n.search(e.value):i.key==="Enter"&&n.step(i.shiftKey?-1:1))}),e}function st({model:n,el:e}){let t=new Q(n),i=He(t),s=()=>(t.tab==="tree"?l.element:a.canvas).focus({preventScroll:!0}),o=we(
t,s),a=be(t),l=new ee(t),h=r("div","main",[l.element,a.element,o]),u=r("div","widget",[i.element,h,Ae(t)],{tabindex:-1});
Te(u),u.addEventListener("keydown",d=>{d.key==="Escape"&&d.target!==i.input&&t.pick([]),d.key===(d.target===i.input?"Arr\
owDown":"/")&&(d.preventDefault(),d.target===i.input?s():i.input.select())});let c=xe(u,i.input),p=Me(t,u),m=new ResizeObserver(
()=>{for(let d of document.getElementsByClassName(`yax-for-${n.get("_token")}`))d.setAttribute("hidden","")});return m.observe(
u),e.append(u),()=>{m.disconnect(),c(),p(),l.dispose(),t.kernel.dispose(),u.remove()}}var Xt={render:st};export{Xt as default};
