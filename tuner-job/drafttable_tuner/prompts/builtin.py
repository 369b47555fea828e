"""Model-written prompts for a user who gives none. Acceptance depends on the task, so they are mixed."""

from drafttable_tuner.prompts.model import Message, Prompt, Sample

_CHAT = (
    "I have four days in Lisbon in March with a six-year-old and no car. Plan each day, with a "
    "fallback for rain and not too many hills.",
    "My sourdough comes out dense with a gummy layer at the bottom. The starter doubles in about ten "
    "hours and my kitchen is 18 °C. What is going wrong, and what should I change first?",
    "Write a polite but firm email to my landlord: the heating has been broken for nine days, I have "
    "reported it twice, and I want a repair date and a rent reduction.",
    "Explain how vaccines train the immune system, first for a ten-year-old and then for a biology student.",
    "Write the opening page of a story in which a lighthouse keeper finds that the tide has stopped.",
    "Quiero empezar a correr, pero llevo años sin hacer ejercicio. Prepárame un plan de ocho semanas "
    "con tres sesiones por semana.",
    "我下周要第一次面试数据分析师的职位。请列出五个常见问题和回答思路。",
)
_CODE = (
    "Write a Python class for a least-recently-used cache whose entries also expire after a given "
    "number of seconds. Add type hints and pytest tests.",
    "This function sometimes never returns. Find the bug, explain it and give a corrected version.\n\n"
    "def search(items, target):\n    low, high = 0, len(items)\n    while low < high:\n"
    "        middle = (low + high) // 2\n        if items[middle] < target:\n            low = middle\n"
    "        else:\n            high = middle\n    return low",
    "Given orders(id, customer_id, placed_at, total) and customers(id, country), write a PostgreSQL "
    "query for the three highest-spending customers per country in each month, and suggest indexes.",
    "Rewrite this in TypeScript with async/await, error handling and a five-second timeout:\n\n"
    "function loadUser(id, done) {\n  fetch('/api/users/' + id).then(r => r.json()).then(user => {\n"
    "    fetch('/api/teams/' + user.teamId).then(r => r.json()).then(team => done(user, team));\n  });\n}",
    "Write a Kubernetes Deployment and Service for a web app on port 8080, with three replicas, "
    "probes, resource limits and a database password taken from a Secret.",
    "Implement a worker pool in Go that runs jobs from a channel, stops on the first error and "
    "respects a context's cancellation.",
    "Write a Bash script that compresses log files older than a week and deletes archives older than "
    "90 days. It needs a dry-run flag and must cope with spaces in file names.",
)
_SUMMARY = (
    "Summarize this incident for executives, then list the follow-up actions.\n\n"
    "At 09:12 a release lowered the checkout service's database pool from 200 connections to 20. "
    "Traffic was light and the canary passed. At 11:40 a marketing email tripled the load, requests "
    "queued, and clients retried without backing off. The alert went to a team that no longer owns "
    "the service, so nobody responded until 12:05. Adding replicas exhausted the database's memory. "
    "The release was rolled back at 12:31 and errors ended at 12:38. About 4,100 orders failed, and "
    "63 customers were charged twice.",
    "Turn these meeting notes into minutes with decisions, owners and open questions.\n\n"
    "launch maybe slips to May, android build still crashes on old phones. design wants another week "
    "for onboarding, product says no. agreed to cut dark mode. legal has not seen the new terms, "
    "product to chase by friday. support needs training before launch, no owner. beta: 410 users, "
    "38% back after a week. pricing still undecided, finance to model both plans.",
    "Summarize these reviews as pros, cons and advice to a buyer.\n\n"
    "1. Quiet and strong on carpet, but the bin is tiny.\n2. The battery lasts 20 minutes, not the "
    "advertised 45.\n3. Light enough for the stairs. The wall mount broke in a month and was replaced "
    "at no cost.\n4. Great with dog hair, but filters are expensive.\n5. It cannot stand up by itself.",
    "Explain this clause in plain English and say what a small customer should watch for.\n\n"
    "This Agreement renews for successive twelve-month terms unless either party gives written notice "
    "at least ninety days before the current term ends. The Supplier may revise its fees on renewal "
    "upon thirty days' notice. Fees are not refundable, and the Supplier's total liability shall not "
    "exceed the fees paid in the three months preceding the claim.",
    "Write a headline and a two-paragraph news summary from these facts.\n\n"
    "The town council voted 7 to 4 to close the old bridge to cars for a one-year trial. Buses, "
    "bicycles and ambulances may still cross. Engineers say that repairs for full traffic would cost "
    "11 million. Shop owners fear losing trade, while two schools support the plan. The detour adds "
    "six minutes. Air quality and shop visits will be reported every quarter.",
    "Translate into French and German, then give the gist in one English sentence.\n\n"
    "Because of a strike at the port, your order will arrive about ten days late. You can wait and "
    "receive a voucher, choose a similar item from stock, or cancel for a full refund. If we do not "
    "hear from you by Friday, we will keep the order open.",
)
_EXTRACTION = (
    "Return this invoice as JSON with its number, dates, line items, tax and total.\n\n"
    "Invoice 2291, issued 3 April, due 3 May. 12 office chairs at 149.00 each; 4 standing desks at "
    "420.00 each; 8 monitor arms at 35.50 each; delivery 60.00. Tax at 20%: 762.40. Total: 4,574.40 EUR.",
    "Make a Markdown table of time, level, service and cause from this log, and name the root fault.\n\n"
    "10:02:11 WARN db disk 96% full\n10:04:37 ERROR db could not write to the journal\n"
    "10:04:38 ERROR orders transaction aborted\n10:04:41 WARN gateway retrying POST /orders\n"
    "10:05:02 ERROR gateway circuit open for orders\n10:09:15 INFO db freed 12 GB",
    "For each ticket give a JSON object with category, urgency, sentiment and a one-line reply.\n\n"
    "A: I was billed twice this month.\nB: Nobody in our company can log in since this morning!\n"
    "C: It would be nice to export reports as PDF.\nD: How do I change my delivery address?",
    "Extract the title, location, salary, required skills and optional skills as YAML.\n\n"
    "We are hiring a senior data engineer in Rotterdam, two days a week on site, for 78,000 to 92,000 "
    "euros. You have five years of Python and SQL and have run Airflow in production. Kafka or "
    "Terraform is a plus. We work in English; Dutch helps but is not needed.",
    "List the ingredients as CSV with quantity and unit, then number the steps.\n\n"
    "Soften two onions in 30 ml of oil, stir in three cloves of garlic and two teaspoons of cumin, then "
    "add 250 g of red lentils, a 400 g tin of tomatoes and a litre of stock. Simmer for 25 minutes, "
    "blend half, and finish with the juice of one lemon.",
    "Turn this message into a JSON array of calendar events with day, start, end and place.\n\n"
    "The design review moves from Monday to Tuesday at 2 pm, for 90 minutes in room 4. Stand-up stays "
    "at 9:15 for a quarter of an hour, online, on Wednesday and Thursday. Friday's lunch is noon to one.",
)
_REASONING = (
    "One pipe fills a tank in 6 hours, another in 4, and a drain empties it in 12. Both pipes run for "
    "an hour before someone opens the drain. When is the tank full? Show each step.",
    "A disease affects 1 person in 500. A test finds 98% of cases and wrongly flags 3% of healthy "
    "people. How likely is the disease after one positive result, and after two? Explain.",
    "Prove by induction that the sum of the first n cubes is the square of the sum of the first n integers.",
    "Five talks, A to E, fill five slots. A is before C, B is neither first nor last, D comes directly "
    "after B, and E is not next to C. Find every possible order and show that there are no others.",
    "A van costs 32,000 to buy, with upkeep of 1,200 a year and a resale value of 14,000 after five "
    "years. Leasing it costs 480 a month with upkeep. Which is cheaper at a 5% discount rate?",
    "Users who turn on notifications stay twice as long, so my team wants to turn them on for everyone. "
    "What is wrong with that reasoning? Design an experiment that would settle it.",
)
_NOTE = (
    "using the built-in prompts; acceptance depends on the text, so give a sample of your own "
    "traffic for a table that fits it"
)


def builtin_prompts() -> Sample:
    # Interleaved, so that a small batch is as mixed as a large one.
    tasks = (_CHAT, _CODE, _SUMMARY, _EXTRACTION, _REASONING)
    texts = [task[i] for i in range(max(map(len, tasks))) for task in tasks if i < len(task)]
    return Sample(tuple(Prompt((Message("user", text),)) for text in texts), len(texts), (_NOTE,))
