def run_controller_round(controller):
    """Run one step of each periodic task of the controller, in the calling thread."""
    controller.follow_up_migrations()
    controller.plan_for_incidents()
    controller.execute_next_plan()
    controller.delete_old_plans()
