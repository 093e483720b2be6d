// Whatever users have typed goes into the page as textContent, and so never becomes markup.
const RETRY_MS = 1000;
const room = new URLSearchParams(location.search).get("room") || "lobby";
const form = document.querySelector("#say");
const messages = document.querySelector("ol");
let socket;

function showState(isOpen) {
  form.querySelector("button").disabled = !isOpen;
  document.querySelector("[role=status]").textContent = isOpen ? "" : "Not connected. Trying again…";
}

function connect() {
  const scheme = location.protocol === "https:" ? "wss:" : "ws:";
  socket = new WebSocket(`${scheme}//${location.host}/rooms/${encodeURIComponent(room)}`);
  socket.onopen = () => {
    messages.replaceChildren(); // the room begins with its history
    showState(true);
  };
  socket.onmessage = ({ data }) => {
    messages.appendChild(document.createElement("li")).textContent = data;
    form.scrollIntoView({ block: "nearest" });
  };
  socket.onclose = () => {
    showState(false);
    setTimeout(connect, RETRY_MS);
  };
}

form.onsubmit = (event) => {
  event.preventDefault();
  socket.send(`${form.author.value}: ${form.text.value}`);
  form.text.value = "";
};
document.querySelector("h1").textContent = room;
connect();
