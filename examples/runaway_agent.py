from openai import AsyncOpenAI

from headrace import App, BudgetExceeded, Workflow
from headrace.llm import create_async_client

app = App()  # $HEADRACE_URL, else ./headrace.db
client = AsyncOpenAI(http_client=create_async_client())  # The one line: it meters every request.


@app.task
async def run_agent(goal: str) -> None:
    messages = [{"role": "user", "content": goal}]
    while True:  # A runaway agent.
        await client.chat.completions.create(model="gpt-4o", messages=messages, max_tokens=100)


@app.workflow(max_cost_units={"microdollars": 20_000})  # A hard cap of $0.02 for each run.
async def research(wf: Workflow, goal: str) -> None:
    await wf.step(run_agent, goal)


if __name__ == "__main__":
    run = research.dispatch("Find the last digit of pi.")
    app.work(once=True)
    try:
        run.result()
    except BudgetExceeded as error:
        print(f"Stopped: {error}")
