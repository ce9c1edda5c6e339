"""Work that is done once a night."""

from datetime import datetime, timedelta

from sqlalchemy import update

from shop.database import Order, Report, Session, insert_once
from unibus import Retry, Router

router = Router()


@router.every("0 0 * * *", tz="Europe/Berlin", name="report", retry=Retry(attempts=100))
async def write_report(tick: datetime, session: Session) -> None:
    """Add up the paid orders that are in no report yet."""
    report = Report(day=tick.date() - timedelta(days=1))
    if await insert_once(session, report):
        new = update(Order).where(Order.status == "paid", Order.report_day.is_(None))
        amounts = await session.scalars(new.values(report_day=report.day).returning(Order.cents))
        report.cents = sum(amounts)
