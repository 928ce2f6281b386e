# Each grant adds one member to one role, and leaves the others as they are.

resource "google_cloud_run_v2_job_iam_member" "airflow_launches" {
  name     = google_cloud_run_v2_job.job.name
  location = var.region
  role     = "roles/run.jobsExecutorWithOverrides"
  member   = local.airflow
}

resource "google_cloud_run_v2_job_iam_member" "airflow_watches" {
  name     = google_cloud_run_v2_job.job.name
  location = var.region
  role     = "roles/run.viewer"
  member   = local.airflow
}

# A role of its own, as Airflow may already be a viewer of this bucket, and a destroy would take that away.
# If the uploads bucket is in another project, name that project here.
resource "google_project_iam_custom_role" "reader" {
  project     = var.project
  role_id     = "batchmap_${replace(var.job_account, "-", "_")}"
  title       = "Read the uploads of ${var.job}"
  permissions = ["storage.objects.get", "storage.objects.list"]
  depends_on  = [google_project_service.apis]
}

resource "google_storage_bucket_iam_member" "airflow_lists_uploads" {
  bucket = var.uploads_bucket
  role   = google_project_iam_custom_role.reader.name
  member = local.airflow
}

resource "google_storage_bucket_iam_member" "airflow_stages" {
  bucket = google_storage_bucket.staging.name
  role   = "roles/storage.objectUser"
  member = local.airflow
}

resource "google_storage_bucket_iam_member" "job_reads_uploads" {
  bucket = var.uploads_bucket
  role   = "roles/storage.objectViewer"
  member = google_service_account.job.member
}

resource "google_storage_bucket_iam_member" "job_stages" {
  bucket = google_storage_bucket.staging.name
  role   = "roles/storage.objectUser"
  member = google_service_account.job.member
}

resource "google_storage_bucket_iam_member" "job_writes_outputs" {
  bucket = google_storage_bucket.outputs.name
  role   = "roles/storage.objectUser"
  member = google_service_account.job.member
}
